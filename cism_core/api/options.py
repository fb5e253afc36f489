"""How an engine is set up, and what it reports about itself."""

import math

import msgspec

from cism_core.api.errors import SettingError
from cism_core.api.params import MAX_SPEC_K

MAX_DEFAULT_KV_MB = 4096


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What can be changed without loading the weights again. Raises `SettingError`."""

    context_length: int | None = None  # None is the model's own; either is clamped to the KV cache
    chat_template: str | None = None  # Jinja source, in place of the model's
    kv_cache_mb: float | None = None  # None is a quarter of the available memory, up to `MAX_DEFAULT_KV_MB`
    max_batch: int = 32  # sequences in a step
    max_batch_tokens: int = 1024  # tokens in a step
    prefill_chunk_tokens: int = 512  # tokens of one sequence in a step
    max_wait: float = 30.0  # seconds without service that raise a request by one priority
    queue_timeout: float = math.inf  # seconds that a request may wait for its first step
    prefix_cache: bool = True
    spec_k: int | None = None  # for requests that set none; None drafts only while it pays

    def __post_init__(self) -> None:
        positive = {
            "context_length": self.context_length,
            "kv_cache_mb": self.kv_cache_mb,
            "max_batch": self.max_batch,
            "max_batch_tokens": self.max_batch_tokens,
            "prefill_chunk_tokens": self.prefill_chunk_tokens,
            "max_wait": self.max_wait,
            "queue_timeout": self.queue_timeout,
        }
        for name, value in positive.items():
            if value is not None and not value > 0:
                raise SettingError(f"{name} must be above 0, not {value}.")
        if self.kv_cache_mb == math.inf:
            raise SettingError("kv_cache_mb must be finite.")
        if self.spec_k is not None and not 0 <= self.spec_k <= MAX_SPEC_K:
            raise SettingError(f"spec_k must be from 0 to {MAX_SPEC_K}, not {self.spec_k}.")


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    model_id: str
    revision: str | None
    architecture: str
    random_weights: bool
    precision: str
    act_precision: str
    quantization: str
    kernel: str
    threads: int
    fingerprint: str  # changes whenever the same request could give different bits
    weight_bytes: int
    weight_mb: float
    kv_bytes_per_token: int
    context_length: int
    block_size: int
    num_blocks: int
    max_batch_tokens: int
    prefill_chunk_tokens: int
    notices: tuple[str, ...]  # what to tell the user at start-up
