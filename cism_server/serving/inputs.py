"""What a reply is asked for, whichever route it came through: prompts to continue, or a conversation."""

import threading
from collections.abc import Sequence
from typing import Any

import msgspec

from cism_core import Engine, Request, SamplingParams, ToolChoice


class Prompts(msgspec.Struct, frozen=True):
    """Texts or lists of token ids, each to be continued."""

    prompts: Sequence[str | list[int]]
    params: SamplingParams
    seed_step: int = 0  # what each prompt adds to the seed of the one before

    @property
    def compiles(self) -> bool:
        """Whether preparing it involves a grammar."""
        return self.params.structure is not None

    def prepare(self, engine: Engine, cancel: threading.Event) -> list[Request]:
        """A request for each prompt. Slow: give it to `Job.prepare`."""
        return [
            engine.prepare(prompt, self.params.for_prompt(index * self.seed_step), cancel=cancel)
            for index, prompt in enumerate(self.prompts)
        ]


class Conversation(msgspec.Struct, frozen=True):
    """Messages to be answered. They and the tools are in the shape that `Engine.prepare_chat` takes."""

    messages: list[dict[str, Any]]
    params: SamplingParams
    tools: list[dict[str, Any]]
    tool_choice: ToolChoice
    parallel_calls: bool
    variables: dict[str, Any]

    @property
    def compiles(self) -> bool:
        """Whether preparing it involves a grammar."""
        return self.params.structure is not None or bool(self.tools)

    def prepare(self, engine: Engine, cancel: threading.Event) -> list[Request]:
        """The one request for the next turn. Slow: give it to `Job.prepare`."""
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


ReplyInput = Prompts | Conversation
