"""A model in memory: its packed weights, its KV pool, and the native pass that runs a step."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, get_args

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cism_core.api.chunks import Chunk, Reading, StateSave
from cism_core.api.errors import ModelError, SettingError
from cism_core.api.options import MAX_THREADS, NARROW_PRECISIONS, KvPrecision, LoadOptions, Precision
from cism_core.host import machine
from cism_core.host.fork import held_across_fork
from cism_core.models.cache_groups import cache_groups
from cism_core.native.paged_attention import block_bytes, kv_bytes_per_token
from cism_core.native.transformer import Transformer
from cism_core.quant.measurement import Measurement
from cism_core.quant.plan import body_bits, decode_bytes
from cism_core.quant.table import LookUp
from cism_core.quant.weights import Weights
from cism_core.runtime.fingerprint import fingerprint_of
from cism_core.runtime.kv_memory import KvMemory
from cism_core.runtime.tower import TowerModel
from cism_core.sources.checkpoint import Checkpoint

# Raise this whenever the same packed weights could give other bits: it is part of the fingerprint.
_ARITHMETIC = 2
_DESCRIPTIONS = {
    "fp32": "none",
    "int8": "balanced and rotated 8-bit integers, with a scale for each row",
    "int6": "balanced and rotated integers of about 6 bits, rounded with error feedback",
    "hybrid-int4": "balanced and rotated integers of 4 to 8 bits, rounded with error feedback",
    "hybrid-fp4": "balanced and rotated 4-bit floats (E2M1) and wider integers, rounded with error feedback",
}


class ModelSettings(NamedTuple):
    """How a model is run, with every default filled in that does not depend on its weights."""

    precision: Precision
    act_precision: str
    kv_precision: str | None
    kernel: str
    threads: int


def choose_settings(checkpoint: Checkpoint, precision: Precision, options: LoadOptions) -> ModelSettings:
    """Checks the options against the model and the machine. Raises `SettingError`."""
    if precision in NARROW_PRECISIONS and not checkpoint.architecture.writes_text:
        raise SettingError(
            f"{checkpoint.model_id} cannot write the text that {precision} is calibrated on: choose "
            "int8 or fp32."
        )
    choose_kv_precision(precision, options.kv_precision)  # so that a wrong name fails before the long wait
    if options.kv_precision == "int8" and checkpoint.architecture.changes_scores:
        raise SettingError(f"The attention of {checkpoint.model_id} needs a kv_precision of fp16 or fp32.")
    return ModelSettings(
        precision,
        choose_activations(checkpoint, precision, options.act_precision),
        # Reading the sound's keys and values is much of each token's cost.
        options.kv_precision
        or ("int8" if checkpoint.architecture.memory_length and precision != "fp32" else None),
        _choose_kernel(options.kernel),
        machine.default_threads()[0] if options.threads is None else _checked_threads(options.threads),
    )


class Model:
    """A checkpoint, packed and ready to run.

    Any thread may call it. Whatever touches its native memory holds one lock, so such calls wait for each
    other, and raise `ModelError` once it is closed. Its attributes never wait, and outlast `close`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        weights: Weights,
        look_up: LookUp | None,
        settings: ModelSettings,
        read_tower: Callable[[], Weights] | None = None,
    ) -> None:
        """`look_up` reads the rows of the model's table, and `read_tower` the weights of its tower."""
        self.architecture = architecture = checkpoint.architecture
        self.precision, self.act_precision, kv_precision, self.kernel, self._threads = settings
        self.measurement = weights.measurement
        self.kv_precision = choose_kv_precision(self.precision, kv_precision, weights.measurement)
        self.quantization = _DESCRIPTIONS[self.precision]
        self.checksum = weights.checksum
        self.weight_bytes = weights.memory.nbytes
        self.body_bits = body_bits(weights.plan)
        self.decode_bytes = decode_bytes(weights.plan)
        self.kv_bytes_per_token = kv_bytes_per_token(architecture, self.kv_precision)
        self.state_bytes = architecture.state_bytes  # of one sequence's recurrent states
        self.cache_windows = [group.window for group in cache_groups(architecture)]
        self.block_bytes = block_bytes(architecture, self.kv_precision)
        self.kv_memory: KvMemory | None = None  # what `allocate_kv` last gave
        # A set's order differs from one process to the next.
        description = repr(replace(architecture, biases=sorted(architecture.biases)))
        self.fingerprint = fingerprint_of(
            *(_ARITHMETIC, self.checksum, description, checkpoint.text.token_count),
            *(self.precision, self.act_precision, self.kv_precision),
            *(
                [checkpoint.tower.digest(), sorted(checkpoint.tower.settings.items())]
                if checkpoint.tower
                else []
            ),
        )
        self.tower = None
        if checkpoint.tower and read_tower:
            modality = checkpoint.tower.modality
            self.tower = TowerModel(modality, read_tower, self.kernel, self.precision, self.act_precision)

        # Re-entrant, so that a signal's handler may close the model.
        self._lock = held_across_fork(threading.RLock(), "model")
        self._memory = weights.memory
        self._transformer: Transformer | None = Transformer(
            architecture,
            weights.tensors,
            token_count=checkpoint.text.token_count,
            kernel=self.kernel,
            threads=self._threads,
            quantise_activations=self.act_precision == "int8",
            kv_precision=self.kv_precision,
            look_up=look_up,
        )
        self.state_blocks = self._transformer.state_blocks  # that hold `state_bytes`

    @contextmanager
    def _locked(self) -> Iterator[Transformer]:
        with self._lock:
            if self._transformer is None:
                raise ModelError("The model has been closed.")
            yield self._transformer

    @property
    def threads(self) -> int:
        """How many threads run a step. Setting it waits for the step that is running."""
        return self._threads

    @threads.setter
    def threads(self, threads: int) -> None:
        with self._locked() as transformer:
            transformer.set_threads(_checked_threads(threads))
            self._threads = threads

    def allocate_kv(self, num_blocks: int) -> KvMemory:
        """Replaces the pool with `num_blocks` for each cache group, or in all if there is none.

        Memory is taken when it is first written.
        """
        memory = KvMemory(num_blocks * max(1, len(self.cache_windows)), self.block_bytes)
        with self._locked() as transformer:
            transformer.set_pool(memory.rows.reshape(-1))
            if self.kv_memory:
                self.kv_memory.close()
            self.kv_memory = memory
        return memory

    def discard_kv(self) -> None:
        """Returns the pool's pages to the system. Nothing may be in use or cached."""
        with self._lock:
            if self._transformer and self.kv_memory:
                machine.discard(self.kv_memory.rows)

    def run(self, chunks: Sequence[Chunk]) -> list[list[Reading]]:
        """Runs one step without the GIL, and gives the answers to each chunk's readouts."""
        with self._locked() as transformer:
            return transformer.run(chunks)

    def keep_drafts(self, kept: Sequence[tuple[Chunk, Sequence[StateSave]]]) -> None:
        """Advances the recurrent states of the last `run`'s chunks over their accepted draft tokens.

        This multiplies no matrix: what each draft token does to the states was logged.
        """
        with self._locked() as transformer:
            transformer.keep_drafts(kept)

    def record_seconds(self) -> NDArray[np.float64]:
        """Gives sums to which later steps add their time, in the order of `STAGE_NAMES`."""
        with self._locked() as transformer:
            return transformer.record_seconds()

    def scan_weights(self) -> float:
        """Reads all the weights once, and gives the seconds that it took."""
        with self._locked():
            return machine.time_scan(self._memory, self._threads)

    def lock_pages(self, lock: bool) -> int:
        """Keeps the weights out of swap, or stops that. Gives their size. `OSError` if the system refuses."""
        call = ctypes.CDLL(None, use_errno=True)["mlock" if lock else "munlock"]
        with self._locked():
            if call(ctypes.c_void_p(self._memory.ctypes.data), ctypes.c_size_t(self._memory.size)):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return self._memory.size

    def close(self) -> None:
        """Returns the weights, the pool and the scratch to the system, once no step is running."""
        if self.tower:
            self.tower.close()
        with self._lock:
            self._transformer = None
            self._memory = np.zeros(0, np.uint8)
            if self.kv_memory:
                self.kv_memory.close()


def choose_kv_precision(precision: str, kv_precision: str | None, measured: Measurement | None = None) -> str:
    """The precision of the KV cache that was asked for, or else the one that the packer chose."""
    choices = get_args(KvPrecision)
    if kv_precision is not None and kv_precision not in choices:
        raise SettingError(f"There is no kv_precision {kv_precision!r}: choose from {', '.join(choices)}.")
    return kv_precision or ("fp32" if precision == "fp32" else measured.kv_precision if measured else "fp16")


def choose_activations(checkpoint: Checkpoint, precision: str, act_precision: str | None = None) -> str:
    """The precision of the matrices' inputs that was asked for, or else the model's default."""
    choices = ("fp32",) if precision == "fp32" else ("int8", "fp32")
    if act_precision is not None and act_precision not in choices:
        raise SettingError(
            f"{precision} weights take act_precision {' or '.join(choices)}, not {act_precision!r}."
        )
    # 8-bit activations move a cross-encoder's logit by up to 0.1, and so a middling score by over 0.02.
    pooler = checkpoint.pooler
    is_cross_encoder = checkpoint.architecture.is_encoder and pooler and pooler.purpose == "rerank"
    return act_precision or ("fp32" if is_cross_encoder else choices[0])


def _choose_kernel(kernel: str) -> str:
    kernels = machine.kernels()
    if kernel not in ("auto", *kernels):
        raise SettingError(f"This CPU has no kernel {kernel!r}: choose from auto, {', '.join(kernels)}.")
    return kernels[0] if kernel == "auto" else kernel


def _checked_threads(threads: int) -> int:
    if not 1 <= threads <= MAX_THREADS:
        raise SettingError(f"threads must be from 1 to {MAX_THREADS}, not {threads}.")
    return threads
