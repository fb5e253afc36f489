"""A model's tower in memory. It encodes spans a little at a time, so that streams go on meanwhile."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.api.spans import Span
from cism_core.host import machine
from cism_core.host.fork import held_across_fork
from cism_core.media.modality import Modality, Pausing, Rows
from cism_core.models.layers import Sublayer
from cism_core.native.tower import TowerPass
from cism_core.quant.weights import Weights

RECENT_BYTES = 32 * 2**20  # of the rows that are kept after their requests, beside the very latest
_PIECE_MULTIPLICATIONS = 1_500_000_000  # for each thread between two pauses: a few hundredths of a second
_LEAST_ROWS, _MOST_ROWS = 96, 512


class TowerModel:
    """Loads its weights when they are first wanted. Any thread may call it.

    A cache hit ends on a block, and so often a few tokens before the end of a picture. The rows of recent
    spans are kept, or each further question would run the tower again for those few.
    """

    def __init__(
        self, modality: Modality, read: Callable[[], Weights], kernel: str, precision: str, act_precision: str
    ) -> None:
        self.modality = modality
        self.kernel = kernel
        self._read: Callable[[], Weights] | None = read
        self._quantises = act_precision == "int8"
        self._kv_precision = "fp32" if precision == "fp32" else "int8" if self._quantises else "fp16"
        self._pass: TowerPass | None = None
        self._recent: OrderedDict[bytes, Rows] = OrderedDict()  # by salt and digest, oldest first
        self._lock = held_across_fork(threading.RLock(), "model")

    @property
    def is_loaded(self) -> bool:
        """Whether its weights are in memory."""
        return self._pass is not None

    def load(self) -> TowerPass:
        """Reads or packs the weights, the first time. Raises `ModelError`."""
        if loaded := self._pass:
            return loaded
        with self._lock:
            if self._read is None:
                raise ModelError("The model has been closed.")
            self._pass = self._pass or TowerPass(
                self.modality.tower,
                self._read().tensors,
                kernel=self.kernel,
                threads=1,
                quantise_activations=self._quantises,
                kv_precision=self._kv_precision,
            )
            return self._pass

    def encode(self, spans: Sequence[Span], salt: bytes | None, seconds: float, threads: int) -> None:
        """Works on the spans in order, for about that long. Those with one `salt` may share their rows."""
        deadline = time.perf_counter() + seconds
        with self._lock:
            run = self.load()
            if run.threads != threads:
                run.set_threads(threads)
            for span in spans:
                if span.rows is None:
                    progress, span.progress = span.progress or self._fill(run, span, salt), None
                    for _ in progress:  # if this is interrupted, the next call starts the span again
                        if time.perf_counter() >= deadline:
                            span.progress = progress
                            return

    def forget(self) -> None:
        """Drops the rows of recent spans."""
        with self._lock:
            self._recent.clear()

    def close(self) -> None:
        """Returns its memory to the system."""
        with self._lock:
            self._read = self._pass = None
            self._recent.clear()

    def _fill(self, run: TowerPass, span: Span, salt: bytes | None) -> Iterator[None]:
        key = (salt or b"") + span.digest
        rows = None if salt is None else self._recent.pop(key, None)
        span.rows = rows = (yield from encode(run, self.modality, span.inputs)) if rows is None else rows
        if salt is not None:
            while sum(kept.nbytes for kept in self._recent.values()) > RECENT_BYTES:
                self._recent.popitem(last=False)
            self._recent[key] = rows


def encode(run: TowerPass, modality: Modality, inputs: NDArray[Any]) -> Pausing[Rows]:
    """Takes one input through a tower."""
    patches = yield from modality.embed(run, inputs)
    rows, coordinates, tower = patches.rows, patches.coordinates(), modality.tower
    kv = machine.allocate(run.kv_bytes(len(rows)))
    for index, (layer, kind) in enumerate(tower.sublayers()):
        step = _rows_at_once(kind, tower.hidden_size, len(rows), run.threads)
        for work in (run.store, run.advance) if kind.cache else (run.advance,):
            for start in range(0, len(rows), step):
                work(index, rows, coordinates, kv, start, min(start + step, len(rows)))
                yield
        if not kind.cache and layer in modality.kept_layers:
            patches.kept.append(rows.copy())
    del kv
    return (yield from modality.connect(run, patches))


def _rows_at_once(kind: Sublayer, width: int, length: int, threads: int) -> int:
    """Cuts a sublayer's rows into even pieces."""
    cost = kind.multiplications_per_token(width) + length * kind.multiplications_per_position // 2
    most = min(max(_PIECE_MULTIPLICATIONS * threads // cost // 32 * 32, _LEAST_ROWS), _MOST_ROWS)
    pieces = -(-length // most)
    return -(-length // (32 * pieces)) * 32
