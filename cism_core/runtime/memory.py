"""The one plan of memory: what an engine may come to use, how large its cache is, and whether it fits."""

import math
from decimal import ROUND_CEILING, Context
from typing import NamedTuple, Self

import msgspec
from msgspec.structs import replace

from cism_core.api.chunks import BLOCK_SIZE
from cism_core.api.errors import ModelError, SettingError
from cism_core.api.options import MAX_DEFAULT_KV_MB, NARROW_PRECISIONS, PRECISIONS, EngineOptions
from cism_core.host import machine
from cism_core.media.modality import Modality
from cism_core.models.architecture import Architecture
from cism_core.models.cache_groups import cache_groups
from cism_core.models.experts import Experts
from cism_core.native.paged_attention import kv_bytes_per_token
from cism_core.quant.feedback import feedback_bytes
from cism_core.quant.reference import SCORED_EVERY, reference_weight_bytes
from cism_core.quant.samples import MOST_MEASURED_TOKENS, MOST_SAMPLES, MOST_TOKENS
from cism_core.quant.tower import plan_tower
from cism_core.quant.weights import estimate_weight_bytes, lay_out
from cism_core.quant.writing import TEXT_TOKENS, TEXTS_AT_ONCE
from cism_core.runtime.model import Model, choose_kv_precision
from cism_core.runtime.tower import RECENT_BYTES
from cism_core.sources.checkpoint import Checkpoint

_MB = 2**20
# Measured, for each token of the vocabulary.
_TOKENIZER_BYTES = 1100  # the tokenizer and the grammars' copy of it; parsing takes no more at its peak
_LOGIT_BYTES = 160  # the rows of logits, and the sampler's
_SLICE_ROWS = 512
_ROW_COPIES = 4  # of the stream and of the widest layer, as floats and as codes
_LOADING_BYTES = 128 * _MB  # for packing, and for a first step
_USUAL_TOKENS = 8192  # so that a model with a short context still has room for a batch
_LEAST_TOKENS = 1024
_USUAL_STATES, _LEAST_STATES = 16, 4  # of a recurrent model: running sequences, and snapshots


class Footprint(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine takes, with a cache of any size."""

    weight_bytes: int
    fixed_bytes: int  # all that the size of the cache does not change: weights, scratch and tokenizer
    token_bytes: int  # in the cache, with a token's part of the snapshots of recurrent states
    state_bytes: int  # of one sequence's recurrent states, in the cache
    draft_ratio: float  # of the draft model's cache to its own
    context_length: int  # that it has, if the cache is large enough

    def total_bytes(self, cache_mb: float) -> int:
        """The engine's whole memory, once a cache of `cache_mb` is full."""
        return self.fixed_bytes + int(cache_mb * _MB * (1 + self.draft_ratio))

    def default_cache_mb(self, room: float, memory: float, wanted_mb: float = 0) -> float:
        """A cache that holds a whole context, or `wanted_mb` if that is more, within what `memory` allows.

        It shrinks so that the engine takes no more than `room` bytes in all, but not until it is of no use.
        """
        usual_mb = self._cache_mb_for(max(self.context_length, _USUAL_TOKENS), _USUAL_STATES)
        fitting_mb = math.floor((room - self.fixed_bytes) / (1 + self.draft_ratio)) / _MB
        cache_mb = min(max(usual_mb, wanted_mb), largest_cache_mb(memory), fitting_mb)
        return max(cache_mb, self._cache_mb_for(_LEAST_TOKENS, _LEAST_STATES))

    def _cache_mb_for(self, tokens: int, states: int) -> float:
        whole_blocks = math.ceil(tokens / BLOCK_SIZE) * BLOCK_SIZE
        return (whole_blocks * self.token_bytes + states * self.state_bytes) / _MB


class Sizes(NamedTuple):
    """What one model's weights take, and each token in its KV cache."""

    architecture: Architecture
    weight_bytes: int
    token_bytes: int
    tower_bytes: int = 0

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        precision: str,
        kv_precision: str | None = None,
        *,
        rounded: bool = False,
    ) -> Self:
        """Estimates them from the architecture alone. `rounded` is as in `Checkpoint`."""
        token_bytes = kv_bytes_per_token(architecture, choose_kv_precision(precision, kv_precision))
        return cls(architecture, estimate_weight_bytes(architecture, precision, rounded=rounded), token_bytes)

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """Reads them from a loaded model."""
        tower = tower_bytes(
            model.tower.modality if model.tower else None, model.architecture, model.precision
        )
        return cls(model.architecture, model.weight_bytes, model.kv_bytes_per_token, tower)


def tower_bytes(modality: Modality | None, text: Architecture, precision: str) -> int:
    """What a tower takes once it is used: its weights, its largest input, and the rows that it keeps."""
    if modality is None:
        return 0
    tower = modality.tower
    patch_bytes = 4 * tower.hidden_size * (_ROW_COPIES + len(modality.kept_layers))
    working = modality.most_patches * patch_bytes + _scratch_bytes(tower)
    kept = RECENT_BYTES + modality.most_tokens * 4 * text.row_size
    return lay_out(plan_tower(tower, precision)).size + working + kept


def largest_cache_mb(memory: float) -> float:
    """The most that a cache takes of so many free bytes, unless a larger one is asked for."""
    return min(memory / 4 / _MB, MAX_DEFAULT_KV_MB)


def estimate_kv_bytes(model: Checkpoint, tokens: int, precision: str, kv_precision: str | None = None) -> int:
    """What a sequence's keys and values take. A layer with a window holds that, and room for one step."""
    architecture, step = model.architecture, EngineOptions().prefill_chunk_tokens + BLOCK_SIZE
    kv_precision = kv_precision or model.kv_precisions.get(precision)
    held = [min(tokens, (group.window or tokens) + step) for group in cache_groups(architecture)]
    token_bytes = kv_bytes_per_token(architecture, choose_kv_precision(precision, kv_precision))
    return sum(held) * token_bytes // max(1, len(held))


def check_room_to_load(checkpoint: Checkpoint, precision: str, *, packs: bool) -> None:
    """Raises `ModelError` if the machine lacks the memory for the weights, any packing, and a small cache."""

    def least(precision: str) -> int:
        architecture = checkpoint.architecture
        _, weight_bytes, token_bytes, _ = Sizes.of(architecture, precision, rounded=checkpoint.rounded)
        running = weight_bytes + _LEAST_TOKENS * token_bytes + architecture.state_bytes
        if packs and precision != "fp32" and not (checkpoint.random_weights or architecture.memory_length):
            # The fp32 pass has ended before the packed weights take their memory.
            running = max(_reference_bytes(architecture), running + _measuring_bytes(architecture))
            if precision in NARROW_PRECISIONS:
                texts = TEXTS_AT_ONCE * (TEXT_TOKENS * token_bytes + architecture.state_bytes)
                running = max(running, weight_bytes + texts + feedback_bytes(architecture))
        return running + _LOADING_BYTES

    available, needed = machine.available_memory(), least(precision)
    if needed > available:
        fitting = [name for name in PRECISIONS if least(name) <= available]
        raise ModelError(
            f"Cannot load {checkpoint.model_id!r}: it needs {needed >> 20:,} MB at {precision}, and only "
            f"{available >> 20:,} MB are available; "
            + (f"try --precision {fitting[0]}." if fitting else "choose a smaller model.")
        )


def _reference_bytes(architecture: Architecture) -> int:
    """The peak of the packer's pass at fp32, which takes all its samples at once."""
    table = architecture.table.shape[1] if architecture.table else 0
    token_bytes = kv_bytes_per_token(architecture, "fp32") + 3 * 4 * table  # read, joined and mixed
    layers = MOST_TOKENS * token_bytes + MOST_SAMPLES * architecture.state_bytes
    layers += _scratch_bytes(replace(architecture, has_head=False), MOST_TOKENS)
    head = (4 + 2) * _measured_logits(architecture)  # as they are computed, and as they are kept
    return reference_weight_bytes(architecture) + max(layers, head)


def _measuring_bytes(architecture: Architecture) -> int:
    """What measuring takes beside the packed weights: the fp32 model's logits, and one sample's own."""
    logits = _measured_logits(architecture)
    return 2 * logits + (4 + 1) * logits // 2 + _scratch_bytes(architecture, _SLICE_ROWS)


def _measured_logits(architecture: Architecture) -> int:
    return MOST_MEASURED_TOKENS // SCORED_EVERY * architecture.vocab_size if architecture.has_head else 0


def footprint_of(served: Sizes, draft: Sizes | None, context_length: int | None) -> Footprint:
    """Estimates the memory of an engine with this served model and this draft model."""
    architecture = served.architecture
    context_length = None if architecture.memory_length else context_length  # a window takes it all
    context_length = min(context_length or architecture.max_context, architecture.max_context)
    fixed = served.weight_bytes + _scratch_bytes(architecture) + architecture.vocab_size * _TOKENIZER_BYTES
    fixed += served.tower_bytes
    token_bytes, draft_ratio = served.token_bytes, 0.0
    if architecture.state_bytes:
        token_bytes = 2 * token_bytes or architecture.state_bytes // BLOCK_SIZE
    if draft:  # `draft_blocks` sizes its cache
        fixed += draft.weight_bytes + _scratch_bytes(draft.architecture) + 4 * draft.architecture.state_bytes
        draft_ratio = draft.token_bytes / served.token_bytes if served.token_bytes else 0
        if architecture.state_bytes or draft.architecture.state_bytes:
            draft_ratio = max(draft_ratio, 0.5)
        if not served.token_bytes or any(cache.window for cache in architecture.caches):
            fixed += context_length * draft.token_bytes  # a sequence can be longer than its own cache
    return Footprint(
        weight_bytes=served.weight_bytes,
        fixed_bytes=fixed,
        token_bytes=token_bytes,
        state_bytes=architecture.state_bytes,
        draft_ratio=draft_ratio,
        context_length=context_length,
    )


def cache_blocks(model: Model, options: EngineOptions) -> int:
    """How many blocks a model's cache has under these options. Raises `SettingError` if too few."""
    megabytes = options.kv_cache_mb or largest_cache_mb(machine.available_memory())
    block_bytes = whole_block_bytes(model)
    least = (_state_blocks(model) + bool(model.cache_windows)) * block_bytes
    if megabytes * _MB < least:
        what = "a state and a short prompt" if model.state_blocks else "one block"
        raise SettingError(f"kv_cache_mb must be at least {_round_up(least / _MB):g}, to hold {what}.")
    return int(megabytes * _MB / block_bytes)


def _round_up(megabytes: float) -> float:
    return float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(megabytes))


def whole_block_bytes(model: Model) -> int:
    """The size of a block as users count them: 16 tokens of all the layers, or a part of a state."""
    return model.kv_bytes_per_token * BLOCK_SIZE or model.block_bytes


def _state_blocks(model: Model) -> int:
    """How many of those blocks a state takes."""
    return -(-model.state_blocks // max(1, len(model.cache_windows)))


def draft_blocks(draft: Model, served: Model, num_blocks: int, context_length: int) -> int:
    """The blocks of a draft model's cache, which always holds one whole sequence.

    It has as many as the served model's, or half of that cache's bytes if either model has states.
    """
    if draft.state_blocks or served.state_blocks:
        num_blocks = num_blocks * whole_block_bytes(served) // 2 // whole_block_bytes(draft)
    kv_blocks = math.ceil(context_length / BLOCK_SIZE) if draft.cache_windows else 0
    return max(num_blocks, kv_blocks + 2 * _state_blocks(draft))


def _scratch_bytes(architecture: Architecture, rows: int | None = None) -> int:
    """For steps of so many rows, or by default of the most that a slice may have."""
    rows = rows or max(_SLICE_ROWS, architecture.max_context if architecture.is_encoder else 0)
    widest = max(spec.shape[-1] for spec in architecture.tensors().values())
    logits = architecture.vocab_size * _LOGIT_BYTES if architecture.has_head else 0
    experts = sum(  # each choice has a row of inputs and one of activations, as floats and as codes
        rows * kind.chosen * 4 * (2 * architecture.hidden_size + 3 * kind.size)
        for kind in {layer.feed_forward for layer in architecture.layers}
        if isinstance(kind, Experts)
    )
    return rows * _ROW_COPIES * 4 * (architecture.hidden_size + widest) + experts + logits
