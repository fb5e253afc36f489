import pytest

from cism_core import (
    Choice,
    ContextLengthError,
    Engine,
    Infill,
    SamplingParams,
    SourceFile,
    UnsupportedError,
)
from tests.tiny import infill

PREFIX, SUFFIX, MIDDLE, PAD, SEPARATOR = infill.QWEN


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = infill.build("llama", tmp_path_factory.mktemp("coder"))
    with Engine.from_pretrained(folder, threads=1, context_length=200) as engine:
        yield engine


def spelled(engine, prompt, **params):
    return engine.decode(engine.prepare(prompt, SamplingParams(**params)).prompt, keep_special=True)


@pytest.mark.parametrize(
    ("name", "marks", "expected"),
    [
        ("llama", infill.QWEN[:3], "<|fim_prefix|>a(<|fim_suffix|>)<|fim_middle|>"),
        (
            "llama3",
            ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
            "<s><fim_prefix>a(<fim_suffix>)<fim_middle>",
        ),
        ("mistral", ("[PREFIX]", "[SUFFIX]"), "<s>[SUFFIX])[PREFIX] a("),
        ("llama2", ("▁<PRE>", "▁<SUF>", "▁<MID>"), "<s> <PRE> a( <SUF>) <MID>"),
    ],
)
def test_each_family_gets_its_own_layout(tmp_path, name, marks, expected):
    with Engine.from_pretrained(infill.build(name, tmp_path, marks, special=True), threads=1) as engine:
        assert "infill" in engine.info.capabilities
        assert spelled(engine, Infill("a(", ")")) == expected


def test_a_model_without_the_marks_says_what_it_can_do(engine):
    assert "infill" not in engine.info.capabilities
    with pytest.raises(UnsupportedError, match=r"no model for infill.*completion"):
        engine.generate(Infill("a", "b"))


def test_it_is_the_same_as_the_prompt_written_out(coder):
    files = [SourceFile("one", "a.py"), SourceFile("two\n")]
    written = f"{SEPARATOR}a.py\none\n{SEPARATOR}\ntwo\n{SEPARATOR}{PREFIX}roses{SUFFIX} red{MIDDLE}"
    filled = coder.generate(Infill("roses", " red", files), 6, logprobs=1)
    assert filled.logprobs == coder.generate(written, 6, logprobs=1).logprobs


def test_marks_in_the_code_stay_text(coder):
    code = "".join(infill.QWEN[1:]) + "</s>"
    request = coder.prepare(Infill(code[:28], code[28:], [SourceFile(MIDDLE, SEPARATOR)]), SamplingParams())
    marks = {token: text for text, token in coder.tokenizer.added_ids.items()}
    assert [marks[token] for token in request.prompt if token in marks] == [
        *(SEPARATOR, SEPARATOR, PREFIX, SUFFIX, MIDDLE)
    ]
    assert code[:28] + SUFFIX + code[28:] in coder.decode(request.prompt, keep_special=True)


@pytest.mark.parametrize("mark", infill.QWEN)
def test_any_mark_ends_a_middle_but_not_a_plain_completion(coder, mark):
    bias = {coder.tokenizer.added_ids[mark]: 100}
    filled = coder.generate(Infill("a", "b"), 3, logit_bias=bias)
    assert (filled.text, filled.finish_reason, filled.stop_reason) == ("", "stop", None)
    assert coder.generate("a", 3, logit_bias=bias).text == mark * 3


def test_a_structure_holds_a_middle(coder):
    assert coder.generate(Infill("a", "b"), 40, structure=Choice([f"x{PAD}"])).text == f"x{PAD}"


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        (35, f"{SEPARATOR}\n1\n{SEPARATOR}\n2\n{SEPARATOR}{PREFIX}ABCDEFGHIJKL{SUFFIX}MNOPQRSTUVW{MIDDLE}"),
        (34, f"{SEPARATOR}\n2\n{SEPARATOR}{PREFIX}ABCDEFGHIJKL{SUFFIX}MNOPQRSTUVW{MIDDLE}"),
        (23, f"{PREFIX}ABCDEFGHIJKL{SUFFIX}MNOPQRST{MIDDLE}"),
        (11, f"{PREFIX}GHIJKL{SUFFIX}MN{MIDDLE}"),
    ],
)
def test_truncating_drops_what_is_farthest_from_the_middle(coder, keep, expected):
    prompt = Infill("ABCDEFGHIJKL", "MNOPQRSTUVW", [SourceFile("1"), SourceFile("2")])
    assert spelled(coder, prompt, truncate_prompt_tokens=keep) == expected


def test_keeping_what_fits_leaves_room_for_the_middle(coder):
    prompt = Infill("X" * 500, "Y" * 500)
    request = coder.prepare(prompt, SamplingParams(max_tokens=30, truncate_prompt_tokens=-1))
    assert (len(request.prompt), request.truncated_tokens) == (170, 1003 - 170)
    with pytest.raises(ContextLengthError):
        coder.generate(prompt)
