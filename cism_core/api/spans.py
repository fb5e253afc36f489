"""The parts of a prompt that are not text: tiles of pictures, and windows of sound."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from cism_core.api.chunks import Embedded

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Span(Embedded, kw_only=True, eq=False):
    """Positions whose rows a tower has yet to make, or has made. The choices of a request share it.

    It keeps its rows until the request ends, so a preemption never runs the tower again. Only the engine
    thread writes to it.
    """

    digest: bytes  # of `inputs`. It enters the keys of blocks, since all placeholders are the same token.
    inputs: NDArray[Any]  # pixels or samples
    two_way: bool = False  # its tokens see each other, so no chunk may end inside it
    progress: Iterator[None] | None = None  # while the tower is part of the way through it
