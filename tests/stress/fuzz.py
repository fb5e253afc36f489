"""Sends generated requests to a server of its own on loopback. Fails on a crash, a hang or a 5xx."""

import argparse
import http.client
import itertools
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import servers
from bench.client import CHAT, COMPLETIONS, BenchError, Json, events, form
from bench.servers import Server
from bench.table import table
from bench.voices import encoded
from tests.reference.pooling import build_classifier
from tests.reference.speech import samples
from tests.stress import hostile
from tests.tiny import hearing, infill, pooling, seeing

CLIENTS = 3
PATIENCE = 90  # seconds: a request that takes longer has hung
# These would fetch other models, take this one away, or hold the machine for minutes.
SKIPPED_ROUTES = ("/v1/models/", "/v1/bench/", "/v1/cache/")

_MODELS = ("generator", "bert", "bert-reranker", "classifier")  # as they are served
_SEERS = ("idefics3", "qwen3.5-sees", "gemma4-two-way")
_HEARER = "whisper"
_CODECS = (
    ("wav", "pcm_s16le"),
    ("wav", "pcm_f32le"),
    ("mp3", "libmp3lame"),
    ("ipod", "aac"),
    ("flac", "flac"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
)
_FORM_FIELDS: dict[str, tuple[object, ...]] = {
    "response_format": ("json", "text", "verbose_json", "verbose_json", "srt", "vtt"),
    "timestamp_granularities[]": ("word", "segment"),
    "stream": ("true", "false"),
    "language": ("en", "en-GB", "auto"),
    **dict.fromkeys(("prompt", "temperature", "seed", "priority"), ("0", "1")),
}
_PICTURE_MODES = {
    "JPEG": ("RGB", "L", "CMYK"),
    "PNG": ("RGBA", "P", "1", "LA"),
    "WEBP": ("RGB", "RGBA"),
    "GIF": ("P",),
    "BMP": ("RGB", "P"),
    "TIFF": ("RGB", "F", "I"),
}
_FAULTS = ("server_error", "api_error", "overloaded_error")  # as OpenAI and Anthropic call a 5xx
_HELLO = [{"role": "user", "content": "Hello"}]
_SOUND_BODIES: dict[str, Json] = {
    CHAT: {"messages": _HELLO},
    COMPLETIONS: {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": _HELLO},
    "/v1/messages/count_tokens": {"messages": _HELLO},
    "/infill": {"input_prefix": "Hello"},
    "/v1/tokenize": {"text": "Hello"},
    "/v1/embeddings": {"input": ["Hello", [7]], "add_special_tokens": False},
    "/api/chat": {"messages": _HELLO, "max_tokens": 20},
    "/api/generate": {"prompt": "Hello", "max_tokens": 20},
    "/api/embed": {"input": "Hello"},
    "/v1/classify": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello", {"text": "there"}]},
}
_NUMBERS = (0, 1, 1, 2, 3, 16, -1, 0.5, 7.0, 300, 2**31, 2**63, 2**64, -(2**63) - 1, 1e308, 1e-320)
_TEXTS = (
    "",
    "a",
    "Hello there. ",
    "é日😀",
    "\x00",
    "\ud800",
    "<|im_end|>",
    "{{ 1 }}",
    '{"a": ',
    "<think>",
    "<|fim_middle|>",
    "7",
)
_ODD_VALUES: tuple[object, ...] = (None, True, [], {}, [[]], [None], {"": None}, "a", -1)


class Requests:
    """Numbered requests. Their bodies follow the OpenAPI description of each route, and stray from it."""

    def __init__(self, openapi: Json, seed: int) -> None:
        self._seed = seed
        self._components = openapi["components"]["schemas"]
        self._bodies = {
            path: methods["post"]["requestBody"]["content"]["application/json"]["schema"]
            for path, methods in openapi["paths"].items()
            if "application/json" in methods.get("post", {}).get("requestBody", {}).get("content", ())
            and not path.startswith(SKIPPED_ROUTES)
        }

    def make(self, number: int) -> tuple[str, bytes]:
        """The path and body, which depend on the seed and the number alone."""
        dice = random.Random(f"{self._seed} {number}")
        if dice.random() < 0.15:
            path, body = hostile.any_structured_chat(dice)
            return path, json.dumps(body | {"stream": dice.random() < 0.3}).encode()
        if dice.random() < 0.1:
            return CHAT, json.dumps(_chat_with_pictures(dice)).encode()
        if dice.random() < 0.1:
            return f"/v1/audio/{dice.choice(('transcriptions', 'translations'))}", _recording(dice)
        path = dice.choice(sorted(self._bodies))
        value = self._value(dice, self._bodies[path], 0)
        if isinstance(value, dict):
            value = value | _SOUND_BODIES.get(path, {}) if dice.random() < 0.6 else value
            value["model"] = _MODELS[
                path.count("embed") + 2 * path.count("rerank") + 3 * path.count("classify")
            ]
            if (
                path.endswith("tokenize") or dice.random() < 0.05
            ):  # any model can tokenize, so it must be named
                value["model"] = dice.choice(_MODELS)
        data = json.dumps(value).encode()
        return path, data[: dice.randrange(len(data))] if dice.random() < 0.02 else data

    def _value(self, dice: random.Random, schema: Json, depth: int) -> object:
        if depth > 9 or dice.random() < 0.02:
            return dice.choice(_ODD_VALUES)
        if "$ref" in schema:
            return self._value(dice, self._components[schema["$ref"].rpartition("/")[2]], depth)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(dice, dice.choice(options), depth)
        if "enum" in schema:
            return dice.choice(schema["enum"])
        match schema.get("type"):
            case "object":
                fields = schema.get("properties") or {dice.choice(_TEXTS): {}}
                names = [*schema.get("required", ()), *dice.choices(sorted(fields), k=dice.randrange(4))]
                return {name: self._value(dice, fields[name], depth + 1) for name in names}
            case "array":
                items = [
                    self._value(dice, schema.get("items", {}), depth + 1) for _ in range(dice.randrange(3))
                ]
                return items * (hostile.any_size(dice, 300) if depth < 2 and dice.random() < 0.1 else 1)
            case "string":
                return dice.choice(_TEXTS) * (hostile.any_size(dice, 10_000) if dice.random() < 0.1 else 1)
            case "integer" | "number":
                return dice.choice(_NUMBERS)
            case "boolean":
                return dice.random() < 0.5
            case "null":
                return None
        return dice.choice((*_ODD_VALUES, *_NUMBERS, *_TEXTS))


def damaged(dice: random.Random, file: bytes) -> bytes:
    """The file, often with a few of its bytes changed or its end cut off. Headers get most of the damage."""
    data = bytearray(file)
    for _ in range(dice.choice((0, 1, 1, 4))):
        data[hostile.any_size(dice, len(data)) - 1] = dice.choice((0, 255, dice.randrange(256)))
    return bytes(data[: dice.randrange(len(data))] if dice.random() < 0.15 else data)


def _recording(dice: random.Random) -> bytes:
    sound = samples("en", dice.uniform(0.01, 10))  # type: ignore[no-untyped-call]
    file = encoded(
        sound, *dice.choice(_CODECS), dice.choice((8000, 16_000, 48_000)), dice.choice(("mono", "stereo"))
    )
    fields = {
        name: dice.choice((*_TEXTS, *_NUMBERS) if dice.random() < 0.1 else values)
        for name, values in _FORM_FIELDS.items()
        if dice.random() < 0.3
    }
    fields |= (
        {"response_format": "verbose_json", "stream": ""} if "timestamp_granularities[]" in fields else {}
    )
    body = form(
        model=_HEARER, **{name: ascii(it).strip("'") for name, it in fields.items()}, file=damaged(dice, file)
    )
    return damaged(dice, body) if dice.random() < 0.1 else body


def _chat_with_pictures(dice: random.Random) -> Json:
    parts = []
    for _ in range(dice.randrange(1, 4)):
        kind = dice.choice(sorted(_PICTURE_MODES))
        image = seeing.picture(hostile.any_size(dice, 300), hostile.any_size(dice, 300))
        file = seeing.file_of(image.convert(dice.choice(_PICTURE_MODES[kind])), kind)
        url = {"url": seeing.data_url(damaged(dice, file)), "detail": dice.choice(("low", "high"))}
        parts += [{"type": "image_url", "image_url": url}, {"type": "text", "text": dice.choice(_TEXTS)}]
    messages = [{"role": dice.choice(("user", "user", "tool", "system", "assistant")), "content": parts}]
    cut = {"truncate_prompt_tokens": hostile.any_size(dice, 200)} if dice.random() < 0.2 else {}
    return {
        "model": dice.choice(_SEERS),
        "messages": messages,
        "max_tokens": 2,
        "n": dice.randrange(1, 3),
    } | cut


def outcome_of(server: Server, path: str, body: bytes) -> int:
    """The status of a request. Raises `BenchError` if the server is at fault."""
    try:
        with server.send(path, body, PATIENCE) as (response, _):
            data = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise BenchError(f"no reply: {error!r}") from error
    for event in events(iter(data.splitlines())):
        if event.get("type") == "response.failed" or (event.get("error") or {}).get("type") in _FAULTS:
            raise BenchError(f"the stream failed: {event}")
    if response.status >= 500 or (response.status != 200 and b"panic" in data):
        raise BenchError(f"{response.status} {data[:300]!r}")
    return response.status


def fuzz(server: Server, seed: int, numbers: Iterator[int], seconds: float) -> list[str]:
    """Prints what happened, and returns what went wrong. It stops at the first fault."""
    requests, end = Requests(server.call("/openapi.json"), seed), time.monotonic() + seconds
    faults: list[str] = []

    def client(_: int) -> Counter[tuple[str, int]]:
        outcomes: Counter[tuple[str, int]] = Counter()
        for number in numbers:
            if faults or time.monotonic() > end:
                break
            path, body = requests.make(number)
            try:
                outcomes[path, outcome_of(server, path, body)] += 1
            except BenchError as error:
                replay = f'make fuzz SEED={seed} ARGS="--only {number}"'
                faults.append(
                    f"{error}\n  POST {path} {body[:500].decode(errors='replace')}\n  To replay: {replay}"
                )
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = sum(clients.map(client, range(CLIENTS)), Counter[tuple[str, int]]())
    print(table((f"seed {seed}", "status", "requests"), [(*key, n) for key, n in sorted(outcomes.items())]))
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("--model", help="the default is a tiny one with random weights")
    parser.add_argument("--duration", type=float, default=600, help="seconds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, help="the number of one request to replay")
    options = parser.parse_args()
    numbers = itertools.count() if options.only is None else iter([options.only])
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or str(infill.build("llama", Path(folder) / "tiny"))  # type: ignore[no-untyped-call]
        variables = {} if options.model else {"CISM_CACHE_DIR": folder}
        others = [pooling.build(name, Path(folder) / name) for name in _MODELS[1:3]]  # type: ignore[no-untyped-call]
        others += [build_classifier("one of three", Path(folder) / "classifier")]  # type: ignore[no-untyped-call]
        others += [hearing.build(Path(folder) / _HEARER)]  # type: ignore[no-untyped-call]
        others += [seeing.build(name, Path(folder) / name) for name in _SEERS]
        names = ",".join((*_MODELS, _HEARER, *_SEERS))
        with servers.cism(model, *others, "--served-name", names, "--threads", 1, **variables) as server:
            faults = fuzz(server, options.seed, numbers, options.duration) + server.stop()
    if faults:
        sys.exit("\n".join(["The fuzzing failed.", *faults]))
    print("The fuzzing passed.")


if __name__ == "__main__":
    main()
