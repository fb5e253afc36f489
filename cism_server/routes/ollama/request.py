"""The bodies of `/api/chat` and `/api/generate`, as a conversation or a prompt."""

import math
import re
import threading
from typing import Annotated, Any, ClassVar

import msgspec

from cism_core import Engine, Infill, SamplingParams
from cism_core.engine.request import Request
from cism_server.errors import ApiError
from cism_server.requests.inputs import Conversation, Prompts, ReplyInput
from cism_server.routes.fields import GenerationRequest, TopCount, refuse
from cism_server.routes.openai.messages import (
    MAX_MESSAGES,
    Message,
    Tool,
    base64_pictures,
    choose_tools,
    plain_messages,
    template_variables,
)

KeepAlive = str | float | None

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = re.compile(r"(\d+(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h|$)", re.ASCII)


def keep_alive_seconds(value: KeepAlive) -> float | None:
    """Reads seconds, or a duration such as "1h30m". One that is negative is for ever."""
    if isinstance(value, str):
        text = value[:64].strip()
        if len(value) > 64 or not text.lstrip("+-") or _PART.sub("", text) not in ("", "-", "+"):
            raise ApiError("invalid_parameter", '`keep_alive` must be seconds, or like "10m".', "keep_alive")
        value = sum(float(count) * _UNITS[unit] for count, unit in _PART.findall(text))
        value = -value if text[0] == "-" else value
    return math.inf if value is not None and value < 0 else value


class OllamaMessage(Message):
    """One turn. Ollama's own client leaves out an empty `content`."""

    thinking: str | None = None
    tool_name: str | None = None

    def as_openai(self) -> Message:
        """The same turn under OpenAI's names."""
        fields = {name: getattr(self, name) for name in Message.__struct_fields__}
        fields["content"] = "" if self.content is None else self.content
        fields["reasoning_content"] = self.thinking or self.reasoning_content
        fields["name"] = self.tool_name or self.name
        return Message(**fields)


class OllamaRequest(GenerationRequest, kw_only=True):
    """What the two routes share. They stream unless told not to."""

    think: bool | str | None = None
    keep_alive: KeepAlive = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    def __post_init__(self) -> None:
        self.stream = self.stream is not False

    @property
    def is_empty(self) -> bool:
        """Whether it only asks for its model to be loaded or unloaded."""
        raise NotImplementedError

    def _params(self) -> SamplingParams:
        self.refuse_all_but_one_text()
        return self.params(logprobs=(self.top_logprobs or 0) if self.logprobs else None)

    def _variables(self) -> dict[str, Any]:
        if isinstance(self.think, str):
            return template_variables(None, self.think)
        return template_variables(None, None, enable_thinking=self.think)


class OllamaChat(OllamaRequest, kw_only=True):
    """A conversation."""

    messages: Annotated[list[OllamaMessage], msgspec.Meta(max_length=MAX_MESSAGES)] | None = None
    tools: list[Tool] | None = None

    @property
    def is_empty(self) -> bool:
        """It has no messages."""
        return not self.messages

    def source(self) -> Conversation:
        """What the request asks for."""
        return Conversation(
            plain_messages([message.as_openai() for message in self.messages or ()]),
            self._params(),
            *choose_tools(self.tools, None),
            parallel_calls=True,
            variables=self._variables(),
            translation=self.translation(),
        )


class _Question(Conversation, frozen=True):
    """One turn, which a model that has no chat template continues as plain text."""

    purpose: ClassVar = "completion"

    def prepare(self, engine: Engine, cancel: threading.Event) -> list[Request]:
        texts = [message["content"] for message in self.messages]
        if "chat" in engine.info.capabilities or not all(isinstance(text, str) for text in texts):
            return super().prepare(engine, cancel)
        return Prompts(["\n\n".join(texts)], self.params, 0, self.translation).prepare(engine, cancel)


class OllamaGenerate(OllamaRequest, kw_only=True):
    """A prompt: one turn of a chat, or with `raw` a text to continue, or with `suffix` one to fill in."""

    prompt: str | None = None
    system: str | None = None
    suffix: str | None = None
    raw: bool | None = None
    images: list[str] | None = None

    @property
    def is_empty(self) -> bool:
        """It has nothing to continue."""
        return not (self.prompt or self.suffix or self.images)

    def source(self) -> ReplyInput:
        """What the request asks for."""
        prompt = self.prompt or ""
        if self.raw or self.suffix:
            advice = "It cannot be used with `raw` or `suffix`."
            refuse(advice, images=self.images, system=self.raw and self.system)
            asked = Infill(prompt, self.suffix) if self.suffix else prompt
            return Prompts([asked], self._params(), 0, self.translation())
        pictures = base64_pictures(self.images or [], "images")
        content = [*pictures, {"type": "text", "text": prompt}] if pictures else prompt
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": content})
        return _Question(messages, self._params(), [], "auto", True, self._variables(), self.translation())
