"""Responses that a later request may continue. They are in memory only, and each key has its own."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

MOST_BYTES = 64 * 2**20  # for each key
MOST_BYTES_EACH = 16 * 2**20
IDLE_SECONDS = 3600
_OVERHEAD = 256  # for each item


class Kept(NamedTuple):
    """A response, as JSON. It holds its whole conversation, so it does not depend on an earlier one."""

    response: bytes
    inputs: tuple[bytes, ...]
    outputs: dict[str, bytes]  # by id

    @property
    def items(self) -> tuple[bytes, ...]:
        """The conversation that continuing it starts from."""
        return *self.inputs, *self.outputs.values()

    @property
    def size(self) -> int:
        """The bytes that it holds, whether or not others share them."""
        return sum(len(item) + _OVERHEAD for item in (self.response, *self.items))


class KeptResponses:
    """One key's. The least recently used leave first. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[str, tuple[Kept, float]] = OrderedDict()  # with the time of its last use
        self._owners: dict[str, str] = {}  # the response of each output item
        self._bytes = 0

    def put(self, response_id: str, kept: Kept) -> None:
        """Keeps a response, which must be within `MOST_BYTES_EACH`."""
        with self._lock:
            self._kept[response_id] = kept, time.monotonic()
            self._owners |= dict.fromkeys(kept.outputs, response_id)
            self._bytes += kept.size
        self.expire()

    def get(self, response_id: str) -> Kept | None:
        """The response, which counts as used."""
        self.expire()
        with self._lock:
            kept, _ = self._kept.pop(response_id, (None, 0))
            if kept:
                self._kept[response_id] = kept, time.monotonic()
            return kept

    def item(self, item_id: str) -> bytes | None:
        """One item of a response's output."""
        kept = self.get(self._owners.get(item_id, ""))
        return kept.outputs[item_id] if kept else None

    def delete(self, response_id: str) -> bool:
        """Forgets a response. Gives whether there was one."""
        with self._lock:
            return response_id in self._kept and self._drop(response_id)

    def expire(self) -> None:
        """Forgets those that are idle for too long, or for which there is no room."""
        with self._lock:
            while self._kept:
                oldest, (_, used) = next(iter(self._kept.items()))
                if self._bytes <= MOST_BYTES and time.monotonic() - used < IDLE_SECONDS:
                    return
                self._drop(oldest)

    def _drop(self, response_id: str) -> bool:
        kept, _ = self._kept.pop(response_id)
        self._bytes -= kept.size
        for item_id in kept.outputs:
            del self._owners[item_id]
        return True
