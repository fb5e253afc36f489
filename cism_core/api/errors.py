"""What the library raises. Each message is one line that names the cause."""

import threading


class CismError(Exception):
    """The base of every error that the library raises on purpose."""


class ModelError(CismError):
    """A model is missing, damaged, unsupported or too large."""


class SettingError(CismError, ValueError):
    """A load-time setting has a value that cannot be honoured."""


class RequestError(CismError, ValueError):
    """A request cannot be served as it stands. `param` names the field to change."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ParameterError(RequestError):
    """A parameter is out of range, or contradicts another."""


class PromptError(RequestError):
    """A prompt is empty, holds an unknown token id, or is refused by the chat template."""


class UnsupportedError(PromptError):
    """A request asks for what CISM or the model cannot do, such as to read a PDF."""


class PictureError(PromptError):
    """A picture is damaged, too large, or in a form that is not read."""


class AudioError(PromptError):
    """A recording is damaged, too long, or has no sound."""


class ContextLengthError(RequestError):
    """A prompt does not fit in the context."""


class SchemaError(RequestError):
    """A schema, regular expression or grammar is invalid, or cannot be enforced."""


class QueueTimeoutError(CismError):
    """A request was not started within the queue timeout."""


class GenerationError(CismError):
    """A request failed after it had started. The others go on."""


class GrammarError(GenerationError, SchemaError):
    """A schema, regular expression or grammar proved too complex after the request had started."""


class AbortedError(CismError):
    """A call that prepares or converts text was given a `cancel` event, and it was set."""


def check_cancel(cancel: threading.Event | None) -> None:
    """Raises `AbortedError` if `cancel` is set. Slow work calls it between its pieces."""
    if cancel is not None and cancel.is_set():
        raise AbortedError("The work was cancelled.")
