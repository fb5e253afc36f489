"""A program that uses each name that the released Python docs show, as they show it."""

import threading

import pytest

import cism_core
from cism_core import (
    CallArguments,
    CallStart,
    Choice,
    Content,
    Engine,
    EngineOptions,
    Footprint,
    Grammar,
    Infill,
    JsonSchema,
    LoadOptions,
    NamedTool,
    Output,
    PreparedModel,
    Priority,
    Reasoning,
    Regex,
    ReplyParser,
    SamplingParams,
    SourceFile,
    estimate_footprint,
    estimate_kv_bytes,
    find_prepared,
    kernels,
    list_prepared,
    open_checkpoint,
    outline_model,
    prepare_folder,
    remove_model,
)
from tests.tiny import infill

ERRORS = {
    "CismError": "ModelError SettingError RequestError AbortedError QueueTimeoutError GenerationError",
    "RequestError": "ParameterError PromptError ContextLengthError SchemaError",
    "PromptError": "UnsupportedError PictureError AudioError",
    "GenerationError": "GrammarError",
    "SchemaError": "GrammarError",
}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def folder(tmp_path):
    return infill.build("llama", tmp_path / "documented")


@pytest.fixture
def engine(folder):
    loading = {"act_precision": None, "kv_precision": None, "revision": None, "local_files_only": True}
    with Engine.from_pretrained(
        folder, precision="int8", threads=1, kernel=kernels()[0], **loading
    ) as engine:
        yield engine


def test_it_exports_the_documented_names_and_no_others():
    errors = {name for base, kinds in ERRORS.items() for name in (base, *kinds.split())}
    assert set(cism_core.__all__) == errors | {name for name in globals() if name in cism_core.__all__}
    for base, kinds in ERRORS.items():
        assert all(issubclass(getattr(cism_core, kind), getattr(cism_core, base)) for kind in kinds.split())


def test_loading_and_sizing(engine, folder):
    engine.configure(max_batch=4, kv_cache_mb=8)
    footprint = estimate_footprint(folder, LoadOptions(), EngineOptions())
    cache_mb = engine.info.cache_bytes / 2**20  # the whole blocks that fit in 8 MB
    assert isinstance(footprint, Footprint) and footprint.total_bytes(cache_mb) == engine.memory_bytes
    assert estimate_kv_bytes(outline_model(folder), 16, "int8") == 16 * engine.info.kv_bytes_per_token
    assert not (engine.files_changed() or engine.info.notices or engine.stats().running)
    engine.flush_prompt_cache()
    Engine.from_pretrained(folder, random_weights=True, save_packed=False, progress=print).close()


def test_generating_and_scoring(engine):
    prompt = engine.format_chat(HELLO, add_generation_prompt=True, continue_final_message=False)
    asked = {"max_new_tokens": 5, "temperature": 0.8, "top_p": 1, "top_k": 0, "seed": 1, "ignore_eos": True}
    output = engine.generate(prompt, logprobs=1, priority=Priority.HIGH, cancel=threading.Event(), **asked)
    assert isinstance(output, Output) and (output.finish_reason, output.completion_tokens) == ("length", 5)
    assert "".join(chunk.text for chunk in engine.stream(prompt, spec_k=0, **asked)) == output.text
    assert engine.generate_batch([prompt], n=2, **asked)[0].token_ids == output.token_ids
    assert output.logprobs[0].token == output.token_ids[0] and output.request.timings.prefill_ms > 0
    ids = engine.encode("hello world")
    assert engine.decode(ids, max_bytes=100) == "hello world"
    assert (engine.logits(ids) == engine.logits(ids, all_positions=True)[-1]).all()
    assert engine.nll("hello world", window=128) > 0
    middle = Infill("def f():", "\n", files=[SourceFile("x = 1", name="x.py")], min_indent=0)
    assert engine.generate(middle, stop="\n").request.truncated_tokens == 0


def test_structures_and_tools(engine):
    structures = [JsonSchema({"const": 7}, strict=False), Regex("7"), Choice(["7"]), Grammar('start: "7"')]
    assert {engine.generate("a", structure=structure).text.strip() for structure in structures} == {"7"}
    tool = {"type": "function", "function": {"name": "now", "parameters": {"additionalProperties": False}}}
    params = SamplingParams(max_tokens=100, thinking_token_budget=None)
    request = engine.prepare_chat(
        HELLO, params, tools=[tool], tool_choice=NamedTool("now"), parallel_tool_calls=False, variables={}
    )
    [output] = engine.complete([request])
    parser = ReplyParser(request.chat)
    kinds = {type(part) for part in parser.feed(output.text) + parser.finish()}
    assert {CallStart, CallArguments} <= kinds <= {Reasoning, Content, CallStart, CallArguments}


def test_requests_and_steps(engine):
    params = SamplingParams(max_tokens=3)
    expected = [output.text for output in engine.follow(engine.prepare_batch(["Once"], params))]
    dropped = engine.prepare_nll("hello world")[0]
    for request in (engine.prepare("Once", params), dropped):
        engine.submit(request)
    engine.abort(dropped)
    text = ""
    while engine.has_work:
        step = engine.plan()
        engine.run(step)
        text += "".join(output.text for output in engine.commit(step) if not output.error)
    assert text == "".join(expected)


def test_embedding_and_reranking(load):
    embedder, reranker = load("bert"), load("bert-reranker")
    shared = {"truncate_prompt_tokens": -1, "priority": Priority.NORMAL, "cache_salt": "a"}
    request, vectors = embedder.prepare_embed(["a dog"], dimensions=8, input_type=None)
    embedder.complete([request])
    assert (vectors == embedder.embed(["a dog"], dimensions=8, **shared)).all()
    request, scores = reranker.prepare_rerank("a pet", ["a dog"])
    reranker.complete([request])
    assert (
        scores == reranker.rerank("a pet", ["a dog"], max_tokens_per_doc=9, **shared) and not request.warnings
    )


def test_the_store(engine, folder, tmp_path):
    (model,) = find_prepared(str(folder))
    assert isinstance(model, PreparedModel) and model in list_prepared()
    assert (model.source, model.revision, model.precision, model.state) == (
        str(folder),
        None,
        "int8",
        "ready",
    )
    prepare_folder(open_checkpoint(folder), tmp_path / "out", "fp32")
    outline = outline_model(tmp_path / "out")
    assert (outline.architecture, outline.prepared_precision) == (outline_model(folder).architecture, "fp32")
    remove_model(model.name)
    assert find_prepared(str(folder)) == []
