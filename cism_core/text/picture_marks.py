"""Carries pictures through a chat template.

A message's content is one string, in which a marker stands for each picture. So whatever joins or moves
messages takes their pictures along. The template sees parts only at the last moment.
"""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from cism_core.text.markers import BREAK

_Messages = list[dict[str, Any]]
_MARKER = re.compile(f"{BREAK}{BREAK}(\\d+)#")  # no disarmed text holds two breaks in a row


class PictureMarks(msgspec.Struct, frozen=True, kw_only=True):
    """The tokens with which a model's prompts show a picture."""

    slot: str  # what its template writes for one
    filler: str  # the token of each position that the tower fills
    opening: str = ""  # what its template writes before the slot, and after it
    closing: str = ""
    others: tuple[str, ...] = ()

    @property
    def tokens(self) -> set[str]:
        """All of them."""
        return {self.slot, self.filler, self.opening, self.closing, *self.others} - {""}


def picture_marker(number: int) -> str:
    """What stands for a conversation's picture."""
    return f"{BREAK}{BREAK}{number}#"


def has_pictures(text: str) -> bool:
    """Whether a message's content holds a marker."""
    return _MARKER.search(text) is not None


def split_at_pictures(text: str) -> tuple[list[str], list[int]]:
    """The texts around the markers, and the pictures' numbers."""
    pieces = _MARKER.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def render_pictures(
    messages: _Messages,
    marks: PictureMarks,
    attempt: Callable[[_Messages], str],
    render: Callable[[_Messages], str],
) -> str:
    """The prompt, with each picture's marker where its tokens belong. `attempt` gives "" on a refusal.

    The template places the pictures if it will. Many drop or refuse those of a tool or of the system, and
    then all are written into their messages' text.
    """
    numbers = [number for message in messages for number in split_at_pictures(message["content"])[1]]
    as_parts = [with_parts(message) if has_pictures(message["content"]) else message for message in messages]
    first, *texts = attempt(as_parts).split(marks.slot)
    if len(texts) == len(numbers):
        return first + "".join(
            picture_marker(number) + text for number, text in zip(numbers, texts, strict=True)
        )

    def framed(marker: re.Match[str]) -> str:
        return marks.opening + marker[0] + marks.closing

    return _MARKER.sub(framed, render(messages))


def with_parts(message: dict[str, Any], pictures: bool = True) -> dict[str, Any]:
    """The message with its content as transformers' parts. Without `pictures`, markers stay in the text."""
    if not isinstance(message["content"], str):
        return message
    texts = split_at_pictures(message["content"])[0] if pictures else [message["content"]]
    parts: list[dict[str, str]] = []
    for index, text in enumerate(texts):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": text}] if text or len(texts) == 1 else []
    return message | {"content": parts}
