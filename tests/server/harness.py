"""A client for the tests. It checks every reply against the `openai` package's types."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import aiohttp
from openai import AsyncOpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from cism_server.http.keys import SERVICE

CHAT, TEXT, BATCH, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/batch", "/v1/responses"
HELLO = [{"role": "user", "content": "hello world"}]
MINIMAL = {
    CHAT: {"messages": HELLO, "max_tokens": 8},
    TEXT: {"prompt": "roses are", "max_tokens": 8},
    BATCH: {"prompts": ["roses are"], "max_tokens": 8},
    RESPONSES: {"input": "hello world", "max_output_tokens": 8},
}
MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
_ALL_MINIMAL = MINIMAL | {MESSAGES: MINIMAL[CHAT], COUNT: {"messages": HELLO}}
# Far more work than any test waits for.
ENDLESS = {"max_tokens": 4000, "n": 16, "ignore_eos": True, "spec_k": 0}


def user(content):
    return [{"role": "user", "content": content}]


def says(text):
    """Fields that make any model answer `text`."""
    return {"structured_outputs": {"choice": [text]}, "max_tokens": 200}


def spells(*tokens):
    """Fields that make a model start with these tokens, which must be distinct and not in the prompt."""
    return {"logit_bias": {token: 100 - 15 * i for i, token in enumerate(tokens)}, "repetition_penalty": 100}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters | {"additionalProperties": False}},
    }


WEATHER = tool(
    "weather", city={"enum": ["Oslo", "Zürich"]}, days={"type": "integer", "minimum": 1, "maximum": 9}
)
CLOCK = tool("clock", zone={"enum": ["UTC", "CET"]})

_EVENT = TypeAdapter(ResponseStreamEvent)


def validate(path, reply, streamed=False):
    copy = json.loads(json.dumps(reply))
    if path in (TEXT, BATCH):
        copy["object"] = "text_completion" if path == BATCH else copy["object"]
        for choice in copy["choices"]:  # the nulls that OpenAI itself sends against its types
            if streamed and choice["finish_reason"] is None:
                choice["finish_reason"] = "stop"
            if (scores := choice["logprobs"]) and scores["token_logprobs"][:1] == [None]:
                scores["token_logprobs"][0], scores["top_logprobs"][0] = 0.0, {}
        Completion.model_validate(copy, strict=True)
    elif path == CHAT:
        (ChatCompletionChunk if streamed else ChatCompletion).model_validate(copy, strict=True)
    elif path == RESPONSES and streamed:
        _EVENT.validate_python(copy, strict=True)
    elif path == RESPONSES:
        Response.model_validate(copy, strict=True)
    return reply


def parse_events(text):
    *data, done = re.findall(r"^data: (.*)$", text, re.MULTILINE)
    assert done == "[DONE]"
    return [json.loads(line) for line in data]


def deltas(chunks, index=0):
    return [choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]


def joined(chunks, field="content", index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(choice.get("delta", choice).get(field) or "" for choice in choices)


class Client:
    def __init__(self, url, session, engine=None, runner=None):
        self.url, self.session, self.engine, self.runner = url, session, engine, runner
        self.app = runner and runner.app

    def sdk(self):
        return AsyncOpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def open(self, path, headers=None, **fields):
        """The raw response to a minimal request with `fields` added."""
        body = _ALL_MINIMAL.get(path.removesuffix("/render"), {}) | fields
        return self.session.post(self.url + path, json=body, headers=headers)

    async def get(self, path):
        async with self.session.get(self.url + path) as response:
            assert response.status == 200, await response.text()
            return await (response.json() if response.content_type == "application/json" else response.text())

    async def post(self, path, **fields):
        async with self.open(path, **fields) as response:
            assert response.status == 200, await response.text()
            return validate(path, await response.json())

    async def choice(self, path, **fields):
        (choice,) = (await self.post(path, **fields))["choices"]
        return choice

    async def stream(self, path, **fields):
        async with self.open(path, stream=True, **fields) as response:
            assert response.status == 200, await response.text()
            return [validate(path, chunk, streamed=True) for chunk in parse_events(await response.text())]

    async def refusal(self, path, status=400, **fields):
        async with self.open(path, **fields) as response:
            return await error_of(response, status)

    async def prompt_text(self, **fields):
        rendered = await self.post(f"{CHAT}/render", **fields)
        return self.engine.decode(rendered["token_ids"], keep_special=True)

    async def until(self, condition):
        """Waits for a condition on the first model's statistics, and returns them."""
        async with asyncio.timeout(30):
            while True:
                stats = next(iter((await self.get("/v1/stats"))["models"].values()))
                if condition(stats):
                    return stats
                await asyncio.sleep(0.005)

    async def until_idle(self):
        return await self.until(
            lambda s: not (s["running"] or s["waiting"] or s["open_requests"] or s["blocks_used"])
        )

    @asynccontextmanager
    async def busy(self, **fields):
        """A stream that is generating for as long as the block lasts."""
        async with self.open(TEXT, **ENDLESS | {"stream": True} | fields) as response:
            assert response.status == 200, await response.text()
            await response.content.readline()
            try:
                yield response
            finally:
                response.close()

    @asynccontextmanager
    async def engine_held(self):
        """Occupies the engine thread, as a long step would."""
        release = threading.Event()
        held = asyncio.create_task(self.app[SERVICE].runner.call(lambda: release.wait(30)))
        await asyncio.sleep(0)
        try:
            yield
        finally:
            release.set()
            await held

    async def connect(self):
        return await asyncio.open_connection("127.0.0.1", int(self.url.rpartition(":")[2]))


async def error_of(response, status):
    assert response.status == status, await response.text()
    error = (await response.json())["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def raw_request(path, **fields):
    body = json.dumps(MINIMAL[path] | fields).encode()
    return b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        path.encode(),
        len(body),
        body,
    )


@asynccontextmanager
async def server_process(*arguments, command=("-m", "cism_server"), env=None):
    """`cism serve` on a free port. Yields the process, a client, and what it logged while starting."""
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *command,
        "serve",
        *map(str, arguments),
        "--port",
        "0",
        stderr=subprocess.PIPE,
        env=env,
    )
    try:
        log = ""
        while "curl" not in log:
            line = await process.stderr.readline()
            assert line, log
            log += line.decode()
        async with aiohttp.ClientSession() as session:
            yield process, Client(re.search(r"Serving on (\S+)\. ", log)[1], session), log
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()
