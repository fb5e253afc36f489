"""Every family of models that CISM runs, by `model_type`."""

from cism_core.loading.families.dense import DENSE_FAMILIES
from cism_core.loading.families.encoders import ENCODER_FAMILIES
from cism_core.loading.families.family import Family
from cism_core.loading.families.granite import GRANITE_FAMILIES

__all__ = ["ENCODER_FAMILIES", "FAMILIES", "Family"]

FAMILIES: dict[str, Family] = {
    **DENSE_FAMILIES,
    **GRANITE_FAMILIES,
    **ENCODER_FAMILIES,
}
