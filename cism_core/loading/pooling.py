"""Works out what a folder pools for, from its sentence-transformers modules or its classification head."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.loading import safetensors
from cism_core.loading.config import Size, unsupported
from cism_core.loading.description import Description
from cism_core.loading.files import convert, read_json, read_json_value
from cism_core.loading.folder import MODEL_CONFIG_FILE, MODULES_FILE, TRANSFORMER_CONFIG_FILE
from cism_core.loading.safetensors import FLOAT_SIZES, StoredTensor
from cism_core.spec.pooling import (
    Dense,
    DenseActivation,
    LayerNorm,
    Normalize,
    Pooler,
    PoolingMode,
    PoolingStage,
)
from cism_core.spec.tensors import Tensors
from cism_core.text.tokenizer import Tokenizer

_MODULES = "Transformer, Pooling, Dense, LayerNorm and Normalize"
_WITH_CONFIG = ("Pooling", "Dense", "LayerNorm", "LogitScore")
_WITH_WEIGHTS = ("Dense", "LayerNorm")
_DEFAULT_MODES: tuple[PoolingMode, ...] = ("mean",)
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of its class, if that is one of sentence-transformers' own, or else its whole path."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _TransformerConfig(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False


class _ModelConfig(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _PoolingConfig(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    # Older versions have a flag for each mode in place of `pooling_mode`.
    pooling_mode_cls_token: bool | None = None
    pooling_mode_max_tokens: bool | None = None
    pooling_mode_mean_tokens: bool | None = None
    pooling_mode_mean_sqrt_len_tokens: bool | None = None
    pooling_mode_weightedmean_tokens: bool | None = None
    pooling_mode_lasttoken: bool | None = None

    def modes(self, filename: str) -> tuple[PoolingMode, ...]:
        """The modes, in the order in which their vectors are joined."""
        flags = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        named = [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        modes = named or [mode for mode, flag in flags.items() if flag] or _DEFAULT_MODES
        return convert([mode.lower() for mode in modes], tuple[PoolingMode, ...], filename)


class _TokenizerLimit(msgspec.Struct):
    model_max_length: float | None = None  # 1e30 stands for none


class _DenseConfig(msgspec.Struct):
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"


class _Shelf:
    """Stored tensors, from which those of the stages are taken. Without any, it makes values up."""

    def __init__(self, stored: dict[str, StoredTensor] | None) -> None:
        self._stored = stored

    def take(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Removes a tensor, and gives its values."""
        if self._stored is None:
            return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        tensor = self._stored.pop(name, None)
        if tensor is None or tensor.shape != shape or tensor.dtype not in FLOAT_SIZES:
            raise ModelError(
                f"its weights lack {name} as floats of shape {shape}, which its config calls for"
            )
        return tensor.rows(0, shape[0])

    def bias(self, name: str, size: int) -> NDArray[np.float32] | None:
        """The bias of a layer, if it has one."""
        return self.take(f"{name}.bias", size) if f"{name}.bias" in (self._stored or ()) else None

    def dense(self, name: str, inputs: int, outputs: int, activation: DenseActivation) -> Dense:
        """A linear layer, as torch stores one."""
        weight = np.ascontiguousarray(self.take(f"{name}.weight", outputs, inputs).T)
        return Dense(weight, self.bias(name, outputs), activation)

    def layer_norm(self, name: str, size: int, eps: float) -> LayerNorm:
        """A norm, as torch stores one."""
        return LayerNorm(self.take(f"{name}.weight", size), self.bias(name, size), eps)


def module_files(folder: Path, *, weights: bool) -> list[str]:
    """The files in subfolders that the folder's modules need, or none if their list cannot be read."""
    try:
        modules = _read_modules(folder)
    except ModelError:  # `read_embedder` says why, and a model that generates can do without them
        return []
    names = []
    for module in modules:
        if module.kind in _WITH_CONFIG:
            names.append(f"{module.path}/config.json")
        if module.kind in _WITH_WEIGHTS and weights:
            names.append(f"{module.path}/{safetensors.SINGLE_FILE}")
    return names


def is_classifier(folder: Path, description: Description, stored: dict[str, StoredTensor] | None) -> bool:
    """Whether it has a classification head. A decoder's config may still name one that its weights lack."""
    if "ForSequenceClassification" not in str(read_json(folder / "config.json").get("architectures")):
        return False
    score = f"{description.family.classifier.score}.weight"
    return description.architecture.is_encoder or stored is None or score in stored


def asks_yes_or_no(folder: Path, model_id: str, description: Description) -> bool:
    """Whether it is Qwen3-Reranker, or made from it. With a chat model's config, only a name tells."""
    if description.config.model_type != "qwen3":
        return False
    kinds = [module.kind for module in _read_modules(folder)]
    names = f"{model_id} {read_json(folder / 'config.json').get('_name_or_path')}"
    return "LogitScore" in kinds or ("Pooling" not in kinds and "rerank" in names.lower())


def read_classifier(
    folder: Path, model_id: str, description: Description, stored: dict[str, StoredTensor] | None
) -> Pooler:
    """A cross-encoder's head, whose tensors it takes out of `stored`."""
    shelf, yes_or_no = _Shelf(stored), asks_yes_or_no(folder, model_id, description)
    config, head, width = description.config, description.family.classifier, description.config.hidden_size
    stated = read_json(folder / "config.json")
    labels = (
        len(stated["id2label"]) if isinstance(stated.get("id2label"), dict) else stated.get("num_labels", 2)
    )
    if labels != 1:
        raise ModelError(f"it classifies into {labels} labels; choose a reranker, which gives one score")
    if config.classifier_activation != "gelu":
        raise unsupported("classifier_activation", config.classifier_activation, "gelu")
    if head.mode == "lasttoken" and not yes_or_no:
        raise ModelError("it is a decoder that classifies, whose prompt is unknown; choose another reranker")
    stages: list[PoolingStage] = []
    if head.dense:
        stages.append(shelf.dense(head.dense, width, width, head.activation))
    if head.norm:
        stages.append(shelf.layer_norm(head.norm, width, config.rms_norm_eps))
    stages.append(shelf.dense(head.score, width, 1, "sigmoid"))
    return _reranker(folder, description, config.classifier_pooling or head.mode, stages, yes_or_no)


def read_yes_or_no(folder: Path, description: Description, tensors: Tensors, tokenizer: Tokenizer) -> Pooler:
    """A pooler for the chance of "yes" against "no": the sigmoid of the gap between two rows of the head."""
    answers = [tokenizer.encode_continuation(word)[0] for word in ("yes", "no")]
    for module in _read_modules(folder):
        if module.kind == "LogitScore":
            stated = _module_config(folder, module)
            answers = convert(
                [stated.get(f"{word}_token_id") for word in ("true", "false")], list[int], module.path
            )
    head = tensors.get("head", tensors["embedding"])
    if not all(0 <= token < head.shape[0] for token in answers):
        raise ModelError("its LogitScore module names a token that it does not have")
    yes, no = (head.read(token, token + 1) for token in answers)
    gap = (yes - no).T * np.float32(description.architecture.logit_scale)
    return _reranker(folder, description, "lasttoken", [Dense(gap, None, "sigmoid")], True)


def read_embedder(folder: Path, description: Description, random_weights: bool) -> Pooler | None:
    """The folder's modules. An encoder without any is pooled by its mean, as sentence-transformers does."""
    modules, width = _read_modules(folder), description.config.hidden_size
    if not modules and not description.architecture.is_encoder:
        return None
    kinds = [module.kind for module in modules]
    for kind in kinds:
        if kind not in ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"):
            raise ModelError(f"it has a module {kind!r}, which CISM does not implement; it has {_MODULES}")
    if modules and (kinds[:2] != ["Transformer", "Pooling"] or {"Transformer", "Pooling"} & {*kinds[2:]}):
        raise ModelError(f"its modules are {', '.join(kinds)}; they must start with Transformer and Pooling")

    pooling, modes = _PoolingConfig(), _DEFAULT_MODES
    if modules:
        filename = f"{modules[1].path}/config.json"
        pooling = convert(_module_config(folder, modules[1]), _PoolingConfig, filename)
        modes = pooling.modes(filename)
    width *= len(modes)
    stages = []
    for module in modules[2:]:
        for stage in _stages(folder, module, width, random_weights):
            stages.append(stage)
            width = stage.weight.shape[1] if isinstance(stage, Dense) else width
    return Pooler(
        purpose="embedding",
        modes=modes,
        stages=tuple(stages),
        width=width,
        max_length=_max_length(folder, description),
        prompts=_prompts(folder),
        include_prompt=pooling.include_prompt,
        lower_case=_transformer_config(folder).do_lower_case,
    )


def _reranker(
    folder: Path, description: Description, mode: PoolingMode, stages: list[PoolingStage], yes_or_no: bool
) -> Pooler:
    return Pooler(
        purpose="rerank",
        modes=(mode,),
        stages=tuple(stages),
        width=1,
        max_length=_max_length(folder, description),
        prompts=_prompts(folder),
        asks_yes_or_no=yes_or_no,
    )


def _read_modules(folder: Path) -> list[_Module]:
    if not (folder / MODULES_FILE).exists():
        return []
    modules = convert(read_json_value(folder / MODULES_FILE), list[_Module], MODULES_FILE)
    for module in modules:
        path = PurePosixPath(module.path)
        if path.is_absolute() or ".." in path.parts or not module.path.isprintable():
            raise ModelError(f"{MODULES_FILE} names {module.path!r}, which is not a folder beside it")
    return modules


def _module_config(folder: Path, module: _Module) -> dict[str, Any]:
    path = folder / module.path / "config.json"
    if not path.exists():
        raise ModelError(f"it lacks {module.path}/config.json, which {MODULES_FILE} calls for")
    try:
        return read_json(path)
    except ModelError as error:  # which would seem to be about the model's own config.json
        raise ModelError(f"in {module.path}, {error}") from None


def _stages(folder: Path, module: _Module, width: int, random_weights: bool) -> Iterator[PoolingStage]:
    if module.kind == "Normalize":
        yield Normalize()
    if module.kind not in _WITH_WEIGHTS:
        return
    stated = _module_config(folder, module)
    if (
        stated.get("use_residual")
        or stated.get("module_input_name", "sentence_embedding") != "sentence_embedding"
    ):
        raise ModelError(
            f"its module {module.path} has a residual or reads tokens, which CISM does not implement"
        )
    shelf = _Shelf(None if random_weights else safetensors.read_folder(folder / module.path))
    if module.kind == "LayerNorm":
        yield shelf.layer_norm("norm", width, 1e-5)
        return
    dense = convert(stated, _DenseConfig, f"{module.path}/config.json")
    name = dense.activation_function.rpartition(".")[2]
    activations: dict[str, DenseActivation] = {kind: kind for kind in get_args(DenseActivation)}
    if name.lower() not in activations:
        raise ModelError(f"its module {module.path} has the activation {name}, which CISM does not implement")
    yield shelf.dense("linear", width, dense.out_features, activations[name.lower()])


def _transformer_config(folder: Path) -> _TransformerConfig:
    return convert(read_json(folder / TRANSFORMER_CONFIG_FILE), _TransformerConfig, TRANSFORMER_CONFIG_FILE)


def _max_length(folder: Path, description: Description) -> int:
    """As sentence-transformers has it: `max_seq_length`, or else the tokenizer's limit."""
    limit: float | None = _transformer_config(folder).max_seq_length
    if limit is None:
        filename = "tokenizer_config.json"
        limit = convert(read_json(folder / filename), _TokenizerLimit, filename).model_max_length
    context = description.architecture.max_context
    return int(limit) if limit and 1 <= limit < context else context


def _prompts(folder: Path) -> dict[str | None, str]:
    config = convert(read_json(folder / MODEL_CONFIG_FILE), _ModelConfig, MODEL_CONFIG_FILE)
    if config.default_prompt_name and config.default_prompt_name not in config.prompts:
        raise ModelError(
            f"{MODEL_CONFIG_FILE} has no prompt {config.default_prompt_name!r} to be its default"
        )
    default = config.prompts.get(config.default_prompt_name or "") or ""
    prompts: dict[str | None, str] = {None: default}
    for input_type, names in _PROMPT_NAMES.items():
        own = [config.prompts[name] or "" for name in names if name in config.prompts]
        prompts[input_type] = next(filter(None, own), "" if own else default)
    return prompts
