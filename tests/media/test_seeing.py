"""Models that see, against transformers and against themselves under load."""

import shutil

import pytest

from cism_core import (
    ContextLengthError,
    Engine,
    JsonSchema,
    ModelError,
    SamplingParams,
    UnsupportedError,
    estimate_footprint,
    kernels,
    open_checkpoint,
    prepare_folder,
)
from cism_core.api.options import EngineOptions, LoadOptions
from cism_core.runtime import tower
from tests import reference
from tests.media.seeing_checks import check_against_transformers
from tests.tiny import seeing
from tests.tiny.seeing import TINY_CHATS, asking, picture

PARAMS = SamplingParams(max_tokens=12, logprobs=3, temperature=0.9, seed=5, ignore_eos=True)
FAMILIES = ["idefics3", "qwen3-vl", "qwen3.5-sees", "gemma3-sees", "gemma4-sees", "gemma4-two-way"]


def bits(output):
    return output.token_ids, output.logprobs


def answer(engine, messages, params=PARAMS, **more):
    return engine.complete([engine.prepare_chat(messages, params, **more)])[0]


@pytest.fixture
def encoded(monkeypatch):
    """Lists the inputs that go through a tower."""
    inputs, encode = [], tower.encode
    monkeypatch.setattr(tower, "encode", lambda *arguments: inputs.append(arguments[2]) or encode(*arguments))
    return inputs


@pytest.mark.parametrize("name", seeing.MODELS)
def test_tokens_and_logprobs_are_those_of_transformers(load, name):
    engine = load(name, precision="fp32")
    assert "vision" in engine.info.capabilities
    for chat, messages in TINY_CHATS.items():
        check_against_transformers(engine, name, chat, messages(), 0.002)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_has_the_same_bits_however_it_is_computed(load, name, encoded, monkeypatch):
    chats = [chat() for chat in TINY_CHATS.values()]
    alone = load(name, prefix_cache=False)
    expected = [bits(answer(alone, chat)) for chat in chats]
    tiles, lengths = len(encoded), [len(alone.format_chat(chat)) for chat in chats]

    # Small steps, a tower that pauses after every piece, other threads and the portable kernel.
    monkeypatch.setattr("cism_core.scheduling.pacing.Pacer.seconds", lambda self, work: 1e-9)
    monkeypatch.setattr(tower, "_PIECE_MULTIPLICATIONS", 1)
    monkeypatch.setattr(tower, "_LEAST_ROWS", 32)
    engine = load(name, prefill_chunk_tokens=23, kernel=kernels()[-1])
    engine.model.threads = 3
    for _ in ("computed", "from the cache"):
        outputs = engine.complete([engine.prepare_chat(chat, PARAMS) for chat in chats])
        assert list(map(bits, outputs)) == expected
    assert all(
        it.request.usage.cached_tokens > length - 50 for it, length in zip(outputs, lengths, strict=True)
    )
    assert len(encoded) == 2 * tiles


@pytest.mark.parametrize("name", FAMILIES)
def test_a_preempted_request_keeps_its_rows_and_its_bits(load, name, encoded):
    chat, engine = TINY_CHATS["turns"](), load(name, max_batch=1, prefix_cache=False, prefill_chunk_tokens=40)
    expected, tiles = answer(engine, chat).token_ids, len(encoded)
    request, tokens = engine.prepare_chat(chat, PARAMS), []
    engine.submit(request)
    for count in range(10_000):
        if count % 7 == 3 and count < 40:
            engine.submit(engine.prepare("urgent", SamplingParams(max_tokens=2, priority=3)))
        step = engine.plan()
        engine.run(step)
        tokens += [
            token for output in engine.commit(step) if output.request is request for token in output.token_ids
        ]
        if not engine.has_work:
            break
    assert request.timeline.preempted and tokens == expected and len(encoded) == 2 * tiles


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5-sees", "gemma3-sees"])
def test_two_pictures_of_one_size_share_no_hit_in_memory_or_on_disk(load, name, tmp_path):
    question = "What is in the picture? Tell me all that you can see in it, and leave nothing out."
    first, second = ([asking(picture(50, 50, seed), question)] for seed in (0, 1))
    expected = [bits(answer(load(name), chat)) for chat in (first, second)]
    assert expected[0] != expected[1]
    engine = load(name, prompt_cache_dir=str(tmp_path))
    assert bits(answer(engine, first)) == expected[0]
    engine.flush_prompt_cache()
    for other in (load(name, prompt_cache_dir=str(tmp_path)), engine):
        output = answer(other, second)
        assert bits(output) == expected[1]
        assert other is engine or output.request.usage.cached_tokens == 0
        output = answer(other, first)
        assert bits(output) == expected[0] and output.request.usage.cached_tokens > 48


def test_a_second_question_runs_no_tower_and_another_owner_gains_nothing(load, encoded):
    engine, image = load("idefics3"), picture(70, 40)
    answer(engine, [asking(image, "a")])
    tiles = len(encoded)
    for padding in range(1, 4):
        answer(engine, [asking(image, "b" * padding)])
    assert len(encoded) == tiles
    answer(engine, [asking(image, "a")], SamplingParams(max_tokens=1, cache_salt="another"))
    assert len(encoded) == 2 * tiles


def test_a_stream_goes_on_while_the_tower_works(load, monkeypatch):
    monkeypatch.setattr("cism_core.scheduling.pacing.Pacer.seconds", lambda self, work: 1e-9)
    engine = load("idefics3", spec_k=0)
    stream = engine.prepare("a", SamplingParams(max_tokens=400, ignore_eos=True))
    pictured = engine.prepare_chat([asking(picture(70, 70))], SamplingParams(max_tokens=1))
    order = [output.request for output in engine.follow([stream, pictured])]
    assert order.index(pictured) > 10 * 2 * 3  # a token for each tile, layer and pass


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5-sees"])
def test_choices_schemas_tools_and_drafts_work_with_pictures(load, tiny_model, name, encoded):
    chat, plain = TINY_CHATS["turns"](), load(name, spec_k=0)
    schema = JsonSchema({"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]})
    cases = [
        (SamplingParams(max_tokens=20, n=3, seed=1), {}),
        (SamplingParams(max_tokens=30, structure=schema), {}),
    ]
    cases.append((SamplingParams(max_tokens=40), {"tools": [reference.WEATHER], "tool_choice": "required"}))

    def run(engine):
        outputs = engine.complete([engine.prepare_chat(chat, params, **more) for params, more in cases])
        return [output.text for output in outputs]

    texts = run(plain)
    assert len(encoded) == len({inputs.tobytes() for inputs in encoded})
    assert len(set(texts[:3])) == 3 and texts[3].startswith('{"a":') and "get_weather" in texts[4]
    drafting = load(name, spec_k=3, draft_model=str(tiny_model("llama")))
    assert run(drafting) == texts and drafting.stats().spec_proposed


def test_a_draft_is_never_a_pictures_placeholders(load):
    engine = load("qwen3-vl", spec_k=8)
    start, filler = (engine.tokenizer.added_ids[f"<|{name}|>"] for name in ("vision_start", "image_pad"))
    params = SamplingParams(max_tokens=4, allowed_token_ids=[start])
    request, drafts = engine.prepare_chat([asking(picture(40, 40))], params), []
    engine.submit(request)
    while engine.has_work:
        step = engine.plan()
        engine.run(step)
        drafts += [token for turn in step.turns for token in turn.draft]
        engine.commit(step)
    assert request.usage.completion_tokens == 4 and filler not in drafts


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma4-sees"])
def test_low_detail_takes_fewer_tokens(load, name):
    engine, url = load(name), seeing.data_url(picture(200, 120))
    high, low = (
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url, "detail": detail}}]}]
        for detail in ("high", "low")
    )
    assert len(engine.format_chat(low)) < 0.7 * len(engine.format_chat(high))
    assert answer(engine, low).prompt_tokens == len(engine.format_chat(low))


def test_pictures_that_the_template_would_drop_are_shown_and_typed_tokens_are_text(load):
    engine, image = load("qwen3-vl"), picture(24, 16)
    result = asking("see <|image_pad|>", image) | {"role": "tool"}
    text = engine.decode(ids := engine.format_chat([asking(image, "?"), result]), keep_special=True)
    assert text.count("<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>") == 2
    assert ids.count(engine.tokenizer.added_ids["<|image_pad|>"]) == 12 and "see <|image_pad|>" in text


def test_a_template_that_reads_only_parts_shows_plain_messages(load, tiny_model):
    source = (tiny_model("idefics3") / "chat_template.jinja").read_text()
    engine = load("idefics3", chat_template=source.replace("message['content'] is string", "false"))
    assert "user\nhello<|im_end|>" in engine.decode(
        engine.format_chat([{"role": "user", "content": "hello"}]), True
    )


def test_truncation_cuts_no_tile_in_two_and_a_long_prompt_is_refused_undecoded(load):
    engine, chat = load("gemma3-sees", context_length=120), [asking(picture(9, 9), picture(9, 9, 1), "?")]
    whole = engine.format_chat(chat)
    request = engine.prepare_chat(chat, SamplingParams(max_tokens=2, truncate_prompt_tokens=100))
    assert [span.end - span.start for span in request.spans] == [49] and len(request.prompt) < 100
    assert request.prompt == whole[request.truncated_tokens :] and engine.complete([request])[0].token_ids
    damaged = seeing.file_of(picture(99, 99))[:200]
    with pytest.raises(ContextLengthError):
        engine.prepare_chat([asking(damaged, damaged, damaged)], PARAMS)


def test_text_alone_loads_no_tower_and_the_budget_counts_it(load, tiny_model, tmp_path):
    engine = load("idefics3")
    answer(engine, [{"role": "user", "content": "hello"}])
    assert not engine.model.tower.is_loaded
    answer(engine, [asking(picture(9, 9))])
    assert engine.model.tower.is_loaded

    blind = shutil.copytree(tiny_model("idefics3"), tmp_path / "blind")
    (blind / "preprocessor_config.json").unlink()
    sizes = [
        estimate_footprint(it, LoadOptions(), EngineOptions()).fixed_bytes for it in (blind, engine.source)
    ]
    assert sizes[1] > sizes[0] + tower.RECENT_BYTES
    with Engine.from_pretrained(blind) as other:
        assert "cannot see: it has no preprocessor_config.json" in other.info.notices[-1]
        with pytest.raises(UnsupportedError, match="cannot see"):
            other.prepare_chat([asking(picture(9, 9))], PARAMS)


@pytest.mark.parametrize("precision", ["fp32", "int8", "hybrid-int4"])
def test_a_prepared_folder_sees_without_its_original(tmp_path, precision):
    original, chat = seeing.build("gemma4-sees", tmp_path / "original"), TINY_CHATS["wide"]()
    with Engine.from_pretrained(original, precision) as engine:
        expected = bits(answer(engine, chat)), engine.info.fingerprint
    prepare_folder(open_checkpoint(original), tmp_path / "prepared", precision)
    shutil.rmtree(original)
    with Engine.from_pretrained(tmp_path / "prepared") as engine:
        shutil.move(tmp_path / "prepared", tmp_path / "moved")
        assert (bits(answer(engine, chat)), engine.info.fingerprint) == expected

    file = tmp_path / "moved" / "tower.weights"
    file.write_bytes(file.read_bytes()[:-1] + b"\x55")
    with Engine.from_pretrained(tmp_path / "moved") as engine, pytest.raises(ModelError, match="damaged"):
        engine.prepare_chat(chat, PARAMS)


def test_another_tower_under_the_same_language_model_has_another_fingerprint(load, tmp_path):
    folder = seeing.build("idefics3", tmp_path / "tuned")
    data = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(data[:-4] + bytes(4))  # the last tensor is the tower's
    with Engine.from_pretrained(folder) as tuned:
        original = load("idefics3")
        assert tuned.model.checksum == original.model.checksum
        assert tuned.model.fingerprint != original.model.fingerprint
