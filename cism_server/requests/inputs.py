"""What a reply is asked for, whichever route it came through: prompts to continue, or a conversation."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import msgspec

from cism_core import Engine, Infill, RequestError, SamplingParams
from cism_core.api.options import Capability
from cism_core.api.params import ToolChoice
from cism_core.engine.request import Request
from cism_core.text.messages import content_text


class Translation(msgspec.Struct, frozen=True):
    """What a route did to a request's fields, of which its client must be told."""

    warnings: tuple[str, ...] = ()  # what it skipped
    field_names: Mapping[str, str] = {}  # from the library's name for a field to the one that the client used

    @contextmanager
    def naming_fields(self) -> Iterator[None]:
        """Renames the `param` of a `RequestError` to the field that the client sent."""
        try:
            yield
        except RequestError as error:
            error.param = self.field_names.get(error.param or "", error.param)
            raise


class Prompts(msgspec.Struct, frozen=True):
    """Texts or lists of token ids, each to be continued; or texts, each to have its middle filled in."""

    prompts: Sequence[str | list[int] | Infill]
    params: SamplingParams
    seed_step: int = 0  # what each prompt adds to the seed of the one before
    translation: Translation = Translation()

    @property
    def purpose(self) -> Capability:
        """What the model must be able to do."""
        return "infill" if isinstance(self.prompts[0], Infill) else "completion"

    @property
    def sequences(self) -> int:
        """How many sequences it generates."""
        return len(self.prompts) * self.params.n

    @property
    def compiles(self) -> bool:
        """Whether preparing it involves a grammar."""
        return self.params.structure is not None

    def prepare(self, engine: Engine, cancel: threading.Event) -> list[Request]:
        """A request for each prompt. Slow: give it to `Job.prepare`."""
        with self.translation.naming_fields():
            return engine.prepare_batch(self.prompts, self.params, seed_step=self.seed_step, cancel=cancel)


class Conversation(msgspec.Struct, frozen=True):
    """Messages to be answered. They and the tools are in the shape that `Engine.prepare_chat` takes."""

    purpose: ClassVar[Capability] = "chat"

    messages: list[dict[str, Any]]
    params: SamplingParams
    tools: list[dict[str, Any]]
    tool_choice: ToolChoice
    parallel_calls: bool
    variables: dict[str, Any]  # for the template; `continue_final_message` is among them
    translation: Translation = Translation()

    @property
    def sequences(self) -> int:
        """How many sequences it generates."""
        return self.params.n

    @property
    def compiles(self) -> bool:
        """Whether preparing it involves a grammar."""
        return self.params.structure is not None or bool(self.tools)

    def prepare(self, engine: Engine, cancel: threading.Event) -> list[Request]:
        """The one request for the next turn. Slow: give it to `Job.prepare`."""
        with self.translation.naming_fields():
            request = engine.prepare_chat(
                self.messages,
                self.params,
                tools=self.tools,
                tool_choice=self.tool_choice,
                parallel_tool_calls=self.parallel_calls,
                variables=self.variables,
                cancel=cancel,
            )
        return [request]

    def prompt_ids(self, engine: Engine, cancel: threading.Event) -> list[int]:
        """The prompt that `prepare` would make, however long it is. Slow too."""
        tools = () if self.tool_choice == "none" else self.tools
        with self.translation.naming_fields():
            return engine.format_chat(self.messages, tools, self.variables, cancel=cancel)

    def followed_by(self, answer: dict[str, Any], *later: dict[str, Any]) -> "Conversation":
        """The conversation once it has been answered. An answer that continued a message joins it."""
        messages, variables = list(self.messages), dict(self.variables)
        variables.pop("add_generation_prompt", None)
        if variables.pop("continue_final_message", False) and messages[-1]["role"] == answer["role"]:
            begun = content_text(messages.pop().get("content"), "messages", [])
            answer = answer | {"content": begun + answer["content"]}
        return msgspec.structs.replace(self, messages=[*messages, answer, *later], variables=variables)


ReplyInput = Prompts | Conversation
