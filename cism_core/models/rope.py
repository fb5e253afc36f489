"""Turns a config's rotary settings, old layout or new, into plain frequencies."""

import math
from typing import Annotated, Any

import msgspec
import numpy as np

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.models.config import Config, Positive, Size, unsupported
from cism_core.models.layers import Rope

# The families that can rotate only the first channels of a head. The others' plain rope turns all of it.
_PARTLY_ROTATED = ("phi3", "qwen3_5", "qwen3_5_text")
_ROPE_TYPES = ("default", "linear", "proportional", "llama3", "yarn", "dynamic", "longrope", "divided")
LENGTH_DEPENDENT = ("dynamic", "longrope")


class RopeSettings(msgspec.Struct, kw_only=True):
    """A config's rotary section, under transformers' names."""

    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)]
    original_max_position_embeddings: Size
    factor: Positive
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()


def read_settings(config: Config, stated: dict[str, Any] | None = None) -> RopeSettings:
    """Checks the config's rotary section, or `stated` in its place for a family that has several."""
    stated = stated or config.rope_scaling or config.rope_parameters or {}
    stated = {name: value for name, value in stated.items() if value is not None}
    kind = stated.get("rope_type", stated.get("type", "default"))
    if config.model_type == "phi3" and kind in ("su", "yarn"):  # its early names
        kind = "longrope"
    if kind not in _ROPE_TYPES:
        raise unsupported("the rope type", kind, ", ".join(_ROPE_TYPES))
    if any(isinstance(value, dict) for value in stated.values()):
        raise unsupported("rope_parameters", "one section for each kind of layer")
    if kind in ("linear", "llama3") and "factor" not in stated:
        raise ModelError(f"config.json asks for {kind} rope scaling without a factor; add one")

    fields = {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": config.partial_rotary_factor or 1.0,
        "original_max_position_embeddings": config.max_position_embeddings,
        "factor": 1.0,
        **stated,
        "rope_type": kind,
    }
    if config.original_max_position_embeddings and kind in ("llama3", "yarn", "longrope"):
        fields["original_max_position_embeddings"] = config.original_max_position_embeddings
    may_be_partial = config.model_type in _PARTLY_ROTATED or kind == "proportional"
    if kind == "default" and not may_be_partial:
        fields["partial_rotary_factor"] = 1.0
    settings = convert(fields, RopeSettings, "the rope section of config.json")
    if "factor" not in stated and kind != "proportional":
        settings.factor = config.max_position_embeddings / settings.original_max_position_embeddings
    if settings.partial_rotary_factor != 1 and not may_be_partial:
        known = f"it for {', '.join(_PARTLY_ROTATED)} and proportional rope"
        raise unsupported("partial_rotary_factor", settings.partial_rotary_factor, known)
    return settings


def build_rope(config: Config, stated: dict[str, Any] | None = None) -> Rope:
    """The rotation that `read_settings` describes."""
    settings = read_settings(config, stated)
    share = 1.0 if settings.rope_type == "proportional" else settings.partial_rotary_factor
    width = int(config.head_size * share)
    if width == 0 or width % 2:
        raise ModelError(f"config.json gives a rotary width of {width}, which must be even and positive")
    plain = [settings.rope_theta ** (-channel / width) for channel in range(0, width, 2)]
    frequencies, magnitude = _scale(plain, settings)
    # Rounding to single precision hides the last-bit differences between maths libraries.
    return Rope(tuple(float(np.float32(value)) for value in frequencies), float(np.float32(magnitude)))


def context_length(config: Config, settings: RopeSettings) -> int:
    """The longest sequence over which the frequencies stay as they are."""
    if settings.rope_type == "longrope":
        return min(settings.original_max_position_embeddings, config.max_position_embeddings)
    if settings.rope_type == "yarn":  # Qwen's recipe adds the scaling and leaves the maximum alone
        stretched = min(settings.original_max_position_embeddings * settings.factor, 2**31 - 1)
        return max(int(stretched), config.max_position_embeddings)
    return config.max_position_embeddings


def with_long_factors(config: Config, settings: RopeSettings) -> Config | None:
    """The config as it holds past the original context, if it has other factors for there."""
    section = config.rope_scaling or config.rope_parameters or {}
    has_more = context_length(config, settings) < config.max_position_embeddings
    if settings.rope_type != "longrope" or not has_more or not section.get("long_factor"):
        return None
    if len(settings.long_factor) != len(settings.short_factor):
        raise ModelError(f"long_factor in config.json must have {len(settings.short_factor)} values")
    return msgspec.structs.replace(config, rope_scaling=section | {"short_factor": settings.long_factor})


_ScaledRope = tuple[list[float], float]  # frequencies, magnitude


def _scale(frequencies: list[float], settings: RopeSettings) -> _ScaledRope:
    match settings.rope_type:
        case "linear":
            return [value / settings.factor for value in frequencies], 1.0
        case "proportional":  # it has the frequencies of the whole head, of which the slowest stand still
            turning = int(settings.partial_rotary_factor * len(frequencies))
            return [
                value / settings.factor if n < turning else 0.0 for n, value in enumerate(frequencies)
            ], 1.0
        case "llama3":
            return _llama3(frequencies, settings)
        case "yarn":
            return _yarn(frequencies, settings)
        case "divided":  # all that GGUF keeps of Llama 3's scaling
            return _longrope(frequencies, settings)[0], 1.0
        case "longrope":
            return _longrope(frequencies, settings)
        case _:  # "dynamic" changes nothing within the original context
            return frequencies, 1.0


def _slowed(frequency: float, factor: float, share: float) -> float:
    """Between the frequency itself, at share 0 and below, and `factor` times slower, from 1 up."""
    share = min(max(share, 0.0), 1.0)
    return frequency * (1 - share + share / factor)


def _llama3(frequencies: list[float], settings: RopeSettings) -> _ScaledRope:
    low, high = settings.low_freq_factor, settings.high_freq_factor
    turns = settings.original_max_position_embeddings / math.tau  # over the context, at frequency 1
    span = max(high - low, 1e-9)
    return [_slowed(value, settings.factor, (high - value * turns) / span) for value in frequencies], 1.0


def _yarn(frequencies: list[float], settings: RopeSettings) -> _ScaledRope:
    def channel_with(turns: float) -> float:
        frequency = turns * math.tau / settings.original_max_position_embeddings
        return -len(frequencies) * math.log(frequency, settings.rope_theta)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(settings.factor, 1))

    first, last = channel_with(settings.beta_fast), channel_with(settings.beta_slow)
    if settings.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    span = (last - first) or 0.001
    scaled = [_slowed(value, settings.factor, (n - first) / span) for n, value in enumerate(frequencies)]
    if settings.attention_factor:
        return scaled, settings.attention_factor
    if settings.mscale and settings.mscale_all_dim:
        return scaled, gain(settings.mscale) / gain(settings.mscale_all_dim)
    return scaled, gain(1)


def _longrope(frequencies: list[float], settings: RopeSettings) -> _ScaledRope:
    if len(settings.short_factor) != len(frequencies):
        raise ModelError(f"short_factor in config.json must have {len(frequencies)} values")
    stretch = math.log(max(settings.factor, 1), max(settings.original_max_position_embeddings, 2))
    scaled = [value / factor for value, factor in zip(frequencies, settings.short_factor, strict=True)]
    return scaled, settings.attention_factor or math.sqrt(1 + stretch)
