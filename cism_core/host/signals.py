"""Keeps Ctrl-C from landing in the middle of work that other threads share."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

# Those whose handlers programs use to raise an exception in whatever code is running.
_INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Runs the handlers of interrupts that arrive during the block only once it has ended."""
    if threading.current_thread() is not threading.main_thread():  # where alone Python runs handlers
        yield
        return
    current = {int(number): signal.getsignal(number) for number in _INTERRUPTS}
    handlers = {number: handler for number, handler in current.items() if callable(handler)}
    arrived: dict[int, FrameType | None] = {}
    try:
        with ExitStack() as restore:
            for number, handler in handlers.items():
                restore.callback(signal.signal, number, handler)
                signal.signal(number, arrived.__setitem__)
            yield
    finally:
        for number, frame in arrived.items():
            handlers[number](number, frame)
