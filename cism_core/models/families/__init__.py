"""Every family of models that CISM runs, by `model_type`."""

from typing import Any

from cism_core.api.errors import ModelError
from cism_core.models.families.dense import DENSE_FAMILIES
from cism_core.models.families.encoders import ENCODER_FAMILIES
from cism_core.models.families.family import Family
from cism_core.models.families.fwkv import FWKV_FAMILIES
from cism_core.models.families.gemma4 import GEMMA4_FAMILIES
from cism_core.models.families.granite import GRANITE_FAMILIES
from cism_core.models.families.lfm import LFM_FAMILIES
from cism_core.models.families.ministral import MINISTRAL_FAMILIES
from cism_core.models.families.qwen3_5 import QWEN3_5_FAMILIES
from cism_core.models.families.seeing import SEEING_FAMILIES
from cism_core.models.families.whisper import WHISPER_FAMILIES

__all__ = ["ENCODER_FAMILIES", "FAMILIES", "Family", "find_family"]

FAMILIES: dict[str, Family] = {
    **DENSE_FAMILIES,
    **FWKV_FAMILIES,
    **GEMMA4_FAMILIES,
    **MINISTRAL_FAMILIES,
    **GRANITE_FAMILIES,
    **LFM_FAMILIES,
    **QWEN3_5_FAMILIES,
    **SEEING_FAMILIES,
    **ENCODER_FAMILIES,
    **WHISPER_FAMILIES,
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def find_family(stated: dict[str, Any]) -> Family:
    """The family that a config names. Raises `ModelError` if CISM does not run it."""
    model_type, text = stated.get("model_type"), stated.get("text_config")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    stated = stated | text if isinstance(text, dict) else stated
    if "surjo" in str(model_type).lower():
        raise ModelError(
            "Surjo's own code is on Hugging Face, but we have not been able to read it, so CISM lacks its "
            "layers; choose another recurrent model, such as LFM2, Qwen3.5 or Granite 4 H"
        )
    if any(stated.get(name) for name in _EXPERT_COUNTS):
        raise ModelError(
            f"it is a mixture of experts of the type {model_type!r}, which CISM does not run; "
            "choose one of Granite's or LFM2's, or a dense model"
        )
    raise ModelError(f"its model_type is {model_type!r}; choose one of {', '.join(sorted(FAMILIES))}")
