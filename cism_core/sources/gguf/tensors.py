"""Finds each of a model's tensors in a GGUF file, and undoes what llama.cpp's converter did to it."""

import math
import re
from collections import defaultdict

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.models.architecture import Architecture
from cism_core.models.layers import Attention
from cism_core.models.recurrent import GatedDeltaNet
from cism_core.models.tensors import Tensor, Tensors, TensorSpec
from cism_core.sources.gguf.header import GgufTensor
from cism_core.sources.tensors import StoredPart

# Each tensor holds, one after the other, those of its parts that the model has and that no earlier one held.
_IN_LAYERS = {
    "attn_norm": "attention_norm",
    "attn_q": "query",
    "attn_k": "key",
    "attn_v": "value",
    "attn_qkv": "query key value mixer_input",
    "attn_qkv_gate": "mixer_input mixer_gate",
    "attn_gate": "mixer_gate head_gates",
    "attn_q_norm": "query_norm",
    "attn_k_norm": "key_norm",
    "attn_output": "output",
    "attn_output_norm": "mlp_norm",
    "ffn_norm": "mlp_norm",
    "post_attention_norm": "output_norm mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "gate up",
    "ffn_down": "down",
    "post_ffw_norm": "down_norm",
    "ffn_gate_inp": "router",
    "exp_probs_b": "choice_bias",
    **{f"ffn_{part}_exps": f"expert_{part}" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": part for part in ("gate", "up", "down")},
    "shortconv.in_proj": "mixer_key mixer_gate mixer_input",
    "shortconv.conv": "convolution",
    "shortconv.out_proj": "mixer_output",
    "ssm_in": "mixer_gate mixer_input mixer_step",
    "ssm_beta": "mixer_strength",
    "ssm_alpha": "mixer_step",
    "ssm_beta_alpha": "mixer_strength mixer_step",
    "ssm_conv1d": "convolution",
    "ssm_dt": "step_bias",
    "ssm_a": "log_rates",
    "ssm_d": "skip",
    "ssm_norm": "mixer_norm",
    "ssm_out": "mixer_output",
    "inp_gate": "per_layer_gate",
    "proj": "per_layer_output",
    "post_norm": "per_layer_output_norm",
    "layer_output_scale": "layer_scale",
}
_OUTSIDE_LAYERS = {
    "token_embd": "embedding",
    "position_embd": "position_embedding",
    "token_types": "type_embedding",
    "output": "head",
    "output_norm": "final_norm",
    "token_embd_norm": "final_norm",  # in LFM
    "per_layer_token_embd": "per_layer_table",
    "per_layer_model_proj": "per_layer_projection",
    "per_layer_proj_norm": "per_layer_norm",
}
_SUFFIXES = {"step_bias": ".bias", "choice_bias": ".bias", "log_rates": "", "skip": ""}
# Those that become settings or a pooler's stages, and the towers that Ollama keeps in the same file.
_READ_ELSEWHERE = re.compile(r"(rope_f\w+|cls|dense_[23]|v|a|mm|mtp)\.")
_INTERLEAVED = ("llama", "smollm3", "mistral3", "granite", "granitemoe", "granitehybrid")


class _Restored(msgspec.Struct, frozen=True):
    """A tensor whose rows, or columns, lie in another order. Rates are stored as minus their exponential."""

    source: Tensor
    order: NDArray[np.intp]
    axis: int = 0
    is_rate: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.float32]:
        if self.axis:
            return self.source.read(start, stop).take(self.order, axis=1)
        rows = self.order[start:stop]
        first = int(rows.min())
        values: NDArray[np.float32] = self.source.read(first, int(rows.max()) + 1)[rows - first]
        if not self.is_rate:
            return values
        if (values >= 0).any():
            raise ModelError("its ssm_a holds a rate that is not negative; download it again")
        return np.array([math.log(-value) for value in values.tolist()], np.float32)


def gguf_tensors(name: str, model: Architecture, stored: dict[str, GgufTensor]) -> Tensors:
    """Checks that the file holds just the tensors of `model`, whose architecture llama.cpp calls `name`."""
    left = {key: tensor for key, tensor in stored.items() if not _READ_ELSEWHERE.match(key)}
    if model.is_encoder and name != "gemma-embedding":
        left = {_by_reader(key, len(model.layers)): tensor for key, tensor in left.items()}
    wanted = defaultdict(list)
    for spec in model.tensors().values():
        if spec.role != "head" or "output.weight" in left:
            wanted[spec.layer, spec.part, spec.role == "bias"].append(spec)

    tensors: Tensors = {}
    for layer in (None, *range(len(model.layers))):
        table, prefix = (_OUTSIDE_LAYERS, "") if layer is None else (_IN_LAYERS, f"blk.{layer}.")
        for their_name, parts in table.items():
            for is_bias in (False, True):
                key = prefix + their_name + (".bias" if is_bias else _SUFFIXES.get(parts, ".weight"))
                held = [(layer, part, is_bias) for part in parts.split() if key in left]
                if specs := [spec for each in held for spec in wanted.pop(each, ())]:
                    for spec, part in zip(specs, _parts(left.pop(key), specs), strict=True):
                        tensors[spec.name] = _restored(part, spec, name, model)
    if wanted:
        lacking = next(iter(wanted.values()))[0].name
        raise ModelError(f"its weights lack the tensor for {lacking}, which its metadata calls for")
    for key in left:
        block = re.match(r"blk\.(\d{1,4})\.(attn_[kv])?", key)
        mixer = model.layers[int(block[1])].mixer if block and int(block[1]) < len(model.layers) else None
        drafts = block and not mixer and any(".nextn." in other for other in left)
        shares = block and block[2] and isinstance(mixer, Attention) and mixer.kv_source is not None
        if not (drafts or shares):
            raise ModelError(f"its weights hold {key!r}, which CISM does not implement for {name}")
    return tensors


def _by_reader(key: str, layers: int) -> str:
    """Names an encoder's norm after the sublayer that reads it, as its family does."""
    if after := re.fullmatch(r"blk\.(\d{1,4})\.layer_output_norm(\.\w+)", key):
        following = int(after[1]) + 1
        return ("output_norm" if following == layers else f"blk.{following}.attn_norm") + after[2]
    return key.replace("token_embd_norm", "blk.0.attn_norm")


def _parts(tensor: GgufTensor, specs: list[TensorSpec]) -> list[StoredPart]:
    """Cuts a tensor into its parts. The converter drops axes of one, and stacks experts on another."""
    shape = (sum(spec.shape[0] for spec in specs), *specs[0].shape[1:])
    if specs[0].role == "table" and tensor.shape[0] > shape[0]:  # only the embedding lost its padding
        tensor = msgspec.structs.replace(tensor, shape=(shape[0], *tensor.shape[1:]))
    if math.prod(tensor.shape) != math.prod(shape) or (len(shape) > 1 and tensor.shape[-1] != shape[1]):
        raise ModelError(f"{tensor.name} has shape {tensor.shape} where its metadata implies {shape}")
    if len(shape) == 1 and tensor.bits < 16:
        raise ModelError(f"{tensor.name} is {tensor.dtype}, though llama.cpp quantises no such tensor")
    source = msgspec.structs.replace(tensor, shape=shape)
    parts, row = [], 0
    for spec in specs:
        parts.append(
            StoredPart(source.held_open() if spec.role == "table" else source, spec.shape, row, False, 0.0)
        )
        row += spec.shape[0]
    return parts


def _restored(part: StoredPart, spec: TensorSpec, name: str, model: Architecture) -> Tensor:
    mixer = None if spec.layer is None else model.layers[spec.layer].mixer
    if isinstance(mixer, Attention) and name in _INTERLEAVED and spec.part in ("query", "key"):
        # llama.cpp's rope turns neighbours together, where transformers' turns a head's two halves.
        return _Restored(
            part, np.arange(spec.shape[0]).reshape(-1, mixer.head_size // 2, 2).swapaxes(1, 2).ravel()
        )
    is_rate = spec.part == "log_rates"
    if isinstance(mixer, GatedDeltaNet) and mixer.heads > mixer.key_heads:
        # The heads that share a key are neighbours in transformers. llama.cpp cycles through the keys.
        width = {
            **dict.fromkeys(("mixer_input", "mixer_gate", "mixer_output"), mixer.head_size),
            **dict.fromkeys(("mixer_step", "mixer_strength", "step_bias", "log_rates"), 1),
            "convolution": mixer.head_size * mixer.taps,
        }.get(spec.part)
        if width:
            axis = int(spec.part == "mixer_output")
            order = np.arange(spec.shape[axis])
            values = order[-mixer.heads * width :]
            values[:] = values.reshape(-1, mixer.key_heads, width).swapaxes(0, 1).ravel()
            return _Restored(part, order, axis, is_rate)
    return _Restored(part, np.arange(spec.shape[0]), is_rate=True) if is_rate else part
