"""A pooler in a prepared folder: its settings for the manifest, and its weights in a file."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.models.pooling import (
    Dense,
    DenseActivation,
    InputTemplate,
    LayerNorm,
    Normalize,
    Pooler,
    PoolingMode,
    PoolingStage,
    Purpose,
    Softmax,
)
from cism_core.sources import safetensors

POOLER_FILE = "pooler.safetensors"

# What `asks_yes_or_no` stands for: the words that Qwen3-Reranker was trained on.
_QUESTION_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {instruction}\n<Query>: "
)
_QUESTION_REST = ("\n<Document>: ", "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class _StageRecord(msgspec.Struct, frozen=True):
    kind: Literal["dense", "layer_norm", "normalize", "softmax"]
    activation: DenseActivation = "identity"
    eps: float = 0.0


class PoolerRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A `Pooler`, without its weights."""

    purpose: Purpose
    modes: tuple[PoolingMode, ...]
    stages: tuple[_StageRecord, ...]
    width: int
    max_length: int
    prompts: list[tuple[str | None, str]]
    include_prompt: bool
    lower_case: bool
    template: InputTemplate | None = None
    labels: tuple[str, ...] = ()
    asks_yes_or_no: bool = False  # version 1 has this in place of a template


def write_pooler(folder: Path, pooler: Pooler) -> PoolerRecord:
    """Writes a pooler's weights into the folder, and gives the rest of it."""
    stages, arrays = [], {}
    for number, stage in enumerate(pooler.stages):
        if isinstance(stage, Normalize | Softmax):
            stages.append(_StageRecord("normalize" if isinstance(stage, Normalize) else "softmax"))
            continue
        if isinstance(stage, Dense):
            stages.append(_StageRecord("dense", activation=stage.activation))
        else:
            stages.append(_StageRecord("layer_norm", eps=stage.eps))
        arrays[f"{number}.weight"] = stage.weight
        if stage.bias is not None:
            arrays[f"{number}.bias"] = stage.bias
    safetensors.write_arrays(folder / POOLER_FILE, arrays)
    changes: dict[str, Any] = {"stages": tuple(stages), "prompts": list(pooler.prompts.items())}
    return PoolerRecord(**msgspec.structs.asdict(pooler) | changes)


def read_pooler(folder: Path, record: PoolerRecord) -> Pooler:
    """The pooler that `write_pooler` was given."""
    stored = safetensors.read_header(folder / POOLER_FILE)
    arrays = {name: tensor.rows(0, tensor.shape[0]) for name, tensor in stored.items()}
    stages = tuple(_stage(stage, number, arrays) for number, stage in enumerate(record.stages))
    changes: dict[str, Any] = {"stages": stages, "prompts": dict(record.prompts)}
    if record.asks_yes_or_no:
        opening = _QUESTION_OPENING.format(instruction=changes["prompts"].get(None) or _INSTRUCTION)
        changes["template"] = InputTemplate({"": (opening, *_QUESTION_REST)})
    fields = msgspec.structs.asdict(record) | changes
    return Pooler(**{name: fields[name] for name in Pooler.__struct_fields__})


def _stage(record: _StageRecord, number: int, arrays: dict[str, NDArray[np.float32]]) -> PoolingStage:
    if record.kind in ("normalize", "softmax"):
        return Normalize() if record.kind == "normalize" else Softmax()
    weight, bias = arrays[f"{number}.weight"], arrays.get(f"{number}.bias")
    return (
        Dense(weight, bias, record.activation)
        if record.kind == "dense"
        else LayerNorm(weight, bias, record.eps)
    )
