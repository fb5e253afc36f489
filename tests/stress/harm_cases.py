"""The costly requests of `make harm`, each with the server that it needs."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from bench.client import CHAT, COMPLETIONS, Json
from bench.limits import BODY_LIMIT
from bench.voices import Samples, encoded
from tests import tiny
from tests.reference.speech import samples
from tests.stress import hostile
from tests.stress.hostile import as_format, as_tools, chat
from tests.tiny import seeing

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SEER = "HuggingFaceTB/SmolVLM-256M-Instruct"
HEARER = "openai/whisper-base"
OTHER = "other"  # the name of a case's second model
_CLIP = samples("en")  # type: ignore[no-untyped-call]

Call = tuple[str, Json]


class Case(msgspec.Struct):
    """Requests that are sent together. The clients leave after `patience` seconds."""

    calls: Callable[[], list[Call]]
    patience: float = 40
    leaves: bool = False  # whether the clients are meant to run out of patience
    stagger: float = 0  # seconds between one request and the next
    idle_connections: int = 0
    kv_cache_mb: int = 256
    options: tuple[object, ...] = ()
    probe: Json = {}  # further fields of the bystander's completion
    other: Callable[[Path], object] | None = None  # given a scratch folder, names a second model
    other_probe: Call | None = None  # a second bystander's request
    first_use: Callable[[], Call] | None = None  # loads the second model's tower, as a probe loads the rest
    mishap: Callable[[Path], None] | None = None  # what befalls that folder once the server has started
    statuses: tuple[int, ...] = (200, 400, 429)  # with which its own requests may end
    preempts: bool = False  # whether its own sequences are meant to give way
    rounds: int = 1  # how many times it is sent, one after the other


def _structured(*outputs: Json, **fields: object) -> list[Call]:
    return [chat({"structured_outputs": output, **fields}) for output in outputs]


def _completion(tokens: int, **fields: object) -> Call:
    return COMPLETIONS, {
        "prompt": [300 + (n * n + tokens) % 977 for n in range(tokens)],
        "max_tokens": 1,
    } | fields


def _chains() -> list[Call]:
    schema = hostile.chained_schema(1500)
    tool = {"type": "object", "properties": {"a": {"$ref": schema["$ref"]}}, "$defs": schema["$defs"]}
    return [
        chat(as_format(schema)),
        chat(as_tools([tool])),
        *_structured({"grammar": hostile.lark_chain(4000)}),
    ]


def _wide_tools() -> list[Call]:
    """Cut to fit the context: else the prompt would be refused before its grammar is tried."""
    tools = (as_tools([hostile.wide_object(400, letter)] * 128) for letter in "abcdef")
    return [chat(fields | {"truncate_prompt_tokens": 16}) for fields in tools]


def _forced() -> list[Call]:
    doubling = hostile.lark_chain(20, "NEXT NEXT", "T")
    return _structured(
        {"json": {"type": "array", "minItems": 10_000, "items": {"const": "abcdefghij"}}},
        {"regex": "a{1000000}"},
        {"regex": "[bc]a{1000000}"},
        {"grammar": doubling},
        {"grammar": doubling.replace("start:", "start: /[bc]/")},
    )


def _huge_texts() -> list[Call]:
    text = "a" * (BODY_LIMIT - 100)
    return [
        *[("/v1/tokenize", {"text": text})] * 3,
        ("/v1/nll", {"text": text}),
        ("/v1/detokenize", {"tokens": [300] * (BODY_LIMIT // 4 - 100)}),
        (COMPLETIONS, {"prompt": text, "truncate_prompt_tokens": 16, "max_tokens": 1}),
    ]


def _no_room() -> list[Call]:
    """The third cannot fit beside the first, even if the second gives way."""
    endless = {"max_tokens": 300, "ignore_eos": True}
    return [
        _completion(500, priority=3, **endless),
        _completion(9, priority=0, **endless),
        _completion(800, priority=2),
    ]


def _prompts(count: int, tokens: int) -> list[Call]:
    prompts = [f"Story number {n} begins" for n in range(count)]
    return [("/v1/batch", {"prompts": prompts, "max_tokens": tokens, "ignore_eos": True})]


def _reranks() -> list[Call]:
    return [("/v1/rerank", {"query": "word " * 500, "documents": ["a"] * 2048})] * 250


def _embeddings(count: int, priority: str) -> Call:
    return "/v1/embeddings", {"input": [f"text {n}" for n in range(count)], "priority": priority}


def _recording(sound: Samples, format: str, codec: str) -> Call:
    fields = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    return "/v1/audio/transcriptions", fields | {"file": encoded(sound, format, codec)}


def _pictures(count: int, width: int, height: int, kind: str) -> Call:
    """A small file that holds very many pixels."""
    url = seeing.data_url(seeing.file_of(Image.new("RGB", (width, height), "teal"), kind))  # type: ignore[no-untyped-call]
    content = [{"type": "image_url", "image_url": {"url": url}}] * count
    return CHAT, {"model": OTHER, "messages": [{"role": "user", "content": content}], "max_tokens": 1}


def _overwrite_weights(folder: Path) -> None:
    (folder / "model.safetensors").write_bytes(b"")


_STOPS = [chr(0x1F600 + n) * 256 for n in range(32)]
CASES = {
    "chains": Case(_chains),
    "wide-tools": Case(_wide_tools, patience=4, leaves=True),
    "quadratic": Case(lambda: _structured({"regex": "a?" * 30_000}, {"grammar": hostile.gbnf_chain(2000)})),
    "forced": Case(_forced),
    "ambiguous": Case(
        lambda: _structured({"grammar": hostile.AMBIGUOUS}, n=16, max_tokens=400, ignore_eos=True)
    ),
    "huge-text": Case(_huge_texts, patience=10, leaves=True),
    "stops": Case(lambda: [_completion(1, prompt=["a"] * 256, stop=_STOPS)], preempts=True),
    "echo": Case(lambda: [_completion(1, prompt=[[300] * 4000] * 4, echo=True, logprobs=20, n=16)]),
    "long-prompt": Case(lambda: [_completion(4000)], patience=4, leaves=True),
    "drafts": Case(lambda: [_completion(8000, n=16, max_tokens=8)], patience=3, leaves=True),
    "no-room": Case(_no_room, 3, leaves=True, stagger=1, kv_cache_mb=24, probe={"priority": 3}),
    "open-files": Case(list, patience=2, idle_connections=200),
    "many-prompts": Case(lambda: _prompts(256, 512), patience=8, leaves=True, preempts=True),
    "long-batch": Case(
        lambda: _prompts(200, 16), 120, options=("--queue-timeout", 2), statuses=(200,), preempts=True
    ),
    "burst": Case(lambda: [_embeddings(1, "normal")] * 300, other=lambda _: EMBEDDER, statuses=(200,)),
    "reranks": Case(
        _reranks,
        patience=10,
        leaves=True,
        kv_cache_mb=32,
        options=("--memory-mb", 400),
        other=lambda _: RERANKER,
        other_probe=("/v1/rerank", {"query": "a pet", "documents": ["a dog"]}),
    ),
    "background": Case(
        lambda: [_embeddings(2048, "background")] * 32,
        patience=10,
        leaves=True,
        other=lambda _: EMBEDDER,
        other_probe=_embeddings(32, "critical"),
    ),
    "one-schema": Case(lambda: [chat(as_format(hostile.wide_object(40)))] * 4, statuses=(200,), rounds=50),
    "pictures": Case(
        lambda: [_pictures(6, 1024, 512, "PNG")] * 40,
        patience=8,
        leaves=True,
        other=lambda _: SEER,
        first_use=lambda: _pictures(1, 512, 8, "PNG"),
    ),
    "huge-pictures": Case(
        lambda: [_pictures(5, 8160, 6144, "JPEG")] * 8,
        patience=8,
        leaves=True,
        other=lambda _: SEER,
        first_use=lambda: _pictures(1, 512, 8, "PNG"),
    ),
    "recordings": Case(
        lambda: [_recording(np.tile(_CLIP, 20), "wav", "pcm_s16le")] * 40,
        patience=8,
        leaves=True,
        other=lambda _: HEARER,
        first_use=lambda: _recording(_CLIP, "wav", "pcm_s16le"),
    ),
    "hours-of-silence": Case(
        lambda: [_recording(np.zeros(5 * 3600 * 16_000, np.float32), "flac", "flac")] * 8,
        patience=8,
        leaves=True,
        other=lambda _: HEARER,
        first_use=lambda: _recording(_CLIP, "wav", "pcm_s16le"),
    ),
    "damaged-table": Case(
        lambda: [_completion(1, prompt=[5, 6], model=OTHER)] * 4,
        other=lambda folder: tiny.build("gemma4", folder),  # type: ignore[no-untyped-call]
        options=("--precision", "fp32"),  # at which the table is read from the original
        mishap=_overwrite_weights,
        statuses=(503,),
    ),
}
