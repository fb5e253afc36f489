"""A tower: the encoder that turns a picture or a sound into rows that a language model reads."""

from msgspec.structs import replace

from cism_core.models.architecture import Architecture
from cism_core.models.tensors import TensorSpec


class Tower(Architecture, frozen=True, kw_only=True):
    """Layers of two-way attention and an MLP. It has no vocabulary, since its input is rows of floats."""

    vocab_size: int = 0
    max_context: int = 1  # it takes a long input in pieces, so no buffer depends on this
    has_head: bool = False
    parts: tuple[TensorSpec, ...]  # the matrices and norms before and after the layers
    clamped: bool = False  # each matrix of the layers has limits on its inputs and its outputs

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor by name."""
        weights = [
            replace(spec, layer=number, input=spec.input and f"{number}.{spec.input}")
            for number, layer in enumerate(self.layers)
            for spec in layer.tensors(self.hidden_size)
        ]
        specs = []
        for weight in (*weights, *self.parts):
            specs.append(weight)
            if weight.part in self.biases:
                specs.append(TensorSpec(weight.part, weight.shape[:1], "bias", layer=weight.layer))
            if self.clamped and weight.role == "projection" and weight.layer is not None:
                specs.append(TensorSpec(f"{weight.part}_limits", (4,), "parameter", layer=weight.layer))
        return {spec.name: spec for spec in specs}
