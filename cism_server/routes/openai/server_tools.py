"""Tool calls that the server runs itself, and the turn of the model that follows them."""

import msgspec

from cism_core import Content, ContextLengthError, Engine, Reasoning, Request
from cism_server.routes.openai.messages import CalledFunction, Conversation, Function, Message, PastCall
from cism_server.serving.arithmetic import calculate
from cism_server.serving.choice import Choice, text_of

CALC = "calc"
MAX_ROUNDS = 4


class ServerCall(msgspec.Struct):
    id: str
    choice: int
    name: str
    arguments: str
    result: str


class _Arguments(msgspec.Struct):
    expression: str


def is_calc(function: Function) -> bool:
    """A function of that name with other arguments is the client's own."""
    properties = (function.parameters or {}).get("properties")
    return function.name == CALC and isinstance(properties, dict) and properties.keys() == {"expression"}


class CalcRounds:
    """One choice's conversation with `calc`."""

    def __init__(self, conversation: Conversation) -> None:
        self.calls: list[ServerCall] = []
        self._conversation = conversation
        self._rounds = 0

    @property
    def tool(self) -> str | None:
        """What the server runs in the coming turn. After the last round, a call goes to the client."""
        return CALC if self._rounds < MAX_ROUNDS else None

    def follow_up(self, choice: Choice, engine: Engine) -> Request | None:
        """Run the turn's calls, and prepare the next turn if one is due and has room. Slow."""
        calls = [
            ServerCall(call.id, choice.index, call.name, call.arguments, _run(call.arguments))
            for call in choice.turn_calls
            if call.index is None
        ]
        self.calls += calls
        self._rounds += 1
        turn, params = choice.turn(), self._conversation.params
        left = None if params.max_tokens is None else params.max_tokens - len(turn.token_ids)
        if choice.calls or left == 0:  # the model cannot go on without the client's results
            return None
        said = Message(
            "assistant",
            text_of(turn.pieces, Content),
            [PastCall(CalledFunction(call.name, call.arguments), call.id) for call in calls],
            reasoning_content=text_of(turn.pieces, Reasoning),
        )
        results = [Message("tool", call.result, tool_call_id=call.id) for call in calls]
        least = max(0, params.min_tokens - len(turn.token_ids))
        self._conversation = msgspec.structs.replace(
            self._conversation,
            messages=[*self._conversation.messages, said, *results],
            params=msgspec.structs.replace(params, n=1, max_tokens=left, min_tokens=least),
            tool_choice="auto",
        )
        try:
            return self._conversation.prepare(engine)
        except ContextLengthError:
            return None


def _run(arguments: str) -> str:
    try:
        return calculate(msgspec.json.decode(arguments, type=_Arguments).expression)
    except msgspec.DecodeError:
        return "error: give one string argument, `expression`"
