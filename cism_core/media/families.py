"""The families that have a tower, by `model_type`."""

from collections.abc import Callable
from typing import Any

from cism_core.media.gemma3 import describe_gemma3
from cism_core.media.gemma4 import describe_gemma4
from cism_core.media.idefics3 import describe_idefics3
from cism_core.media.modality import Modality
from cism_core.media.qwen import describe_qwen
from cism_core.media.whisper import describe_whisper
from cism_core.models.architecture import Architecture

# Each takes config.json, the processor's settings and the language model, and may raise `ModelError`.
TOWERS: dict[str, Callable[[dict[str, Any], dict[str, Any], Architecture], Modality]] = {
    "idefics3": describe_idefics3,
    "smolvlm": describe_idefics3,
    "qwen3_vl": describe_qwen,
    "qwen3_5": describe_qwen,
    "gemma3": describe_gemma3,
    "gemma4": describe_gemma4,
    "whisper": describe_whisper,
}
