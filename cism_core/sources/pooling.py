"""Works out what a folder pools for, from its sentence-transformers modules or its classification head."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, cast, get_args

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cism_core.api.errors import ModelError
from cism_core.files import convert, read_json, read_json_value
from cism_core.models.config import Size, unsupported
from cism_core.models.description import Description
from cism_core.models.pooling import (
    Dense,
    DenseActivation,
    LayerNorm,
    Normalize,
    Pooler,
    PoolingMode,
    PoolingStage,
    Purpose,
    Softmax,
)
from cism_core.models.tensors import Tensors
from cism_core.sources import safetensors
from cism_core.sources.folder import MODULES_FILE
from cism_core.sources.input_template import named_tokens, read_input_template
from cism_core.sources.safetensors import StoredTensor
from cism_core.sources.sentence_config import TransformerTask, read_model_config, read_transformer_config

_MODULES = "Transformer, Pooling, Dense, LayerNorm and Normalize"
_WITH_CONFIG = ("Pooling", "Dense", "LayerNorm", "LogitScore")
_WITH_WEIGHTS = ("Dense", "LayerNorm")
# Older versions have a flag for each mode in place of `pooling_mode`. The vectors are joined in this order.
_MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_VECTOR = "sentence_embedding"  # the feature that each module reads and writes
_NO_TEMPLATE = (
    "and no template for a query and a document; save it as sentence-transformers' CrossEncoder does, with "
    "a chat template for those two roles"
)


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of its class, if that is one of sentence-transformers' own, or else its whole path."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _PoolingConfig(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _LogitScoreConfig(msgspec.Struct):
    true_token_id: int
    false_token_id: int | None = None


class _DenseConfig(msgspec.Struct):
    out_features: Size
    activation_function: str = "Tanh"


class _Labelling(msgspec.Struct):
    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, msgspec.Meta(gt=0, le=2**16)] = 2
    problem_type: str | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        named = self.id2label or {}
        return tuple(named.get(index, f"LABEL_{index}") for index in range(len(named) or self.num_labels))


class _StageWeights:
    """Builds pooling stages from stored tensors, which it removes. Given None, it uses random values."""

    def __init__(self, stored: dict[str, StoredTensor] | None) -> None:
        self._stored = stored

    def take(self, name: str, *shape: int) -> NDArray[np.float32]:
        """Removes a tensor, and gives its values."""
        if self._stored is None:
            return np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        tensor = self._stored.pop(name, None)
        if tensor is None or tensor.shape != shape or not tensor.is_readable:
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
    except ModelError:  # `read_pooler` says why, and a model that generates can do without them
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
    if not (description.architecture.is_encoder or stored is None or score in stored):
        return False
    return len(_read_modules(folder)) < 2  # or else its modules take the place of the head


def read_classifier(folder: Path, description: Description, stored: dict[str, StoredTensor] | None) -> Pooler:
    """The head of a classifier or a cross-encoder. It takes those tensors out of `stored`."""
    weights = _StageWeights(stored)
    config, head, width = description.config, description.family.classifier, description.config.hidden_size
    labelling = convert(read_json(folder / "config.json"), _Labelling, "config.json")
    labels = labelling.labels
    if config.classifier_activation != "gelu":
        raise unsupported("classifier_activation", config.classifier_activation, "gelu")
    stages: list[PoolingStage] = []
    if head.dense:
        stages.append(weights.dense(head.dense, width, width, head.activation))
    if head.norm:
        stages.append(weights.layer_norm(head.norm, width, config.rms_norm_eps))
    mode = config.classifier_pooling or head.mode
    if len(labels) > 1:
        is_several = labelling.problem_type == "multi_label_classification"
        stages.append(weights.dense(head.score, width, len(labels), "sigmoid" if is_several else "identity"))
        stages += [] if is_several or labelling.problem_type == "regression" else [Softmax()]
        pooler = _pooler(folder, description, "sequence-classification", "classification", (mode,), stages)
        return replace(pooler, width=len(labels), labels=labels)
    stages.append(weights.dense(head.score, width, 1, "sigmoid"))
    pooler = _pooler(folder, description, "sequence-classification", "rerank", (mode,), stages)
    if mode == "lasttoken":
        if not pooler.template:
            raise ModelError(f"it is a decoder that classifies, {_NO_TEMPLATE}")
        # transformers scores the last token that is not padding.
        if (pad := named_tokens(folder).get("pad_token")) and pooler.template.pieces[""][-1].endswith(pad):
            raise ModelError("its chat template ends in the padding token, which CISM does not implement")
    return pooler


def read_pooler(
    folder: Path, description: Description, tensors: Tensors, random_weights: bool
) -> Pooler | None:
    """The pooler that the folder's modules describe, or None for a decoder that has no modules."""
    modules = _read_modules(folder)
    if [module.kind for module in modules] == ["Transformer", "LogitScore"]:
        return _read_logit_score(folder, modules[1], description, tensors)
    if modules or description.architecture.is_encoder:
        return _read_embedder(folder, modules, description, random_weights)
    return None


def _read_logit_score(folder: Path, module: _Module, description: Description, tensors: Tensors) -> Pooler:
    """A reranker such as Qwen3's, whose score is the sigmoid of the logit of "yes" less that of "no"."""
    architecture = description.architecture
    answers = convert(_module_config(folder, module), _LogitScoreConfig, f"{module.path}/config.json")
    if not architecture.has_head or architecture.logit_cap:
        raise ModelError("its LogitScore module needs a head whose logits are not capped")
    head = tensors.get("head", tensors["embedding"])

    def row(token: int) -> NDArray[np.float32]:
        if not 0 <= token < head.shape[0]:
            raise ModelError("its LogitScore module names a token that it does not have")
        return head.read(token, token + 1)

    gap = row(answers.true_token_id) - (0 if answers.false_token_id is None else row(answers.false_token_id))
    score = Dense(gap.T * np.float32(architecture.logit_scale), None, "sigmoid")
    pooler = _pooler(folder, description, "text-generation", "rerank", ("lasttoken",), [score])
    if not pooler.template:
        raise ModelError(f"it has a LogitScore module, {_NO_TEMPLATE}")
    return pooler


def _read_embedder(
    folder: Path, modules: list[_Module], description: Description, random_weights: bool
) -> Pooler:
    """The folder's modules, which give a vector, or a CrossEncoder's score.

    An encoder without any is pooled by its mean, as sentence-transformers does.
    """
    kinds = [module.kind for module in modules]
    for kind in kinds:
        if kind not in ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout"):
            raise ModelError(f"it has a module {kind!r}, which CISM does not implement; it has {_MODULES}")
    if modules and (kinds[:2] != ["Transformer", "Pooling"] or {"Transformer", "Pooling"} & {*kinds[2:]}):
        raise ModelError(f"its modules are {', '.join(kinds)}; they must start with Transformer and Pooling")

    modes, include_prompt = _read_pooling(folder, modules[1]) if modules else (("mean",), True)
    width = description.config.hidden_size * len(modes)
    settings, stages = read_model_config(folder), []
    ranks = settings.model_type == "CrossEncoder"
    for module in modules[2:]:
        for stage in _stages(folder, module, width, random_weights, ranks and module is modules[-1]):
            stages.append(stage)
            width = stage.weight.shape[1] if isinstance(stage, Dense) else width
    if not ranks:
        pooler = _pooler(folder, description, "feature-extraction", "embedding", modes, stages)
        width = min(settings.truncate_dim or width, width)
        return replace(pooler, width=width, include_prompt=include_prompt)
    if width != 1:
        raise ModelError(f"it is a CrossEncoder whose modules end in {width} numbers, and not in one score")
    stages.append(Dense(np.ones((1, 1), np.float32), None, "sigmoid"))
    return _pooler(folder, description, "feature-extraction", "rerank", modes, stages)


def _read_pooling(folder: Path, module: _Module) -> tuple[tuple[PoolingMode, ...], bool]:
    """The modes of a Pooling module, and whether it pools the prompt too."""
    stated, filename = _module_config(folder, module), f"{module.path}/config.json"
    config = convert(stated, _PoolingConfig, filename)
    named = [config.pooling_mode] if isinstance(config.pooling_mode, str) else config.pooling_mode
    flagged = [
        mode
        for mode, flag in _MODE_FLAGS.items()
        if convert(stated.get(flag) or False, bool, f"{flag} in {filename}")
    ]
    modes = [mode.lower() for mode in named or flagged or ["mean"]]
    return convert(modes, tuple[PoolingMode, ...], filename), config.include_prompt


def _pooler(
    folder: Path,
    description: Description,
    task: TransformerTask,
    purpose: Purpose,
    modes: tuple[PoolingMode, ...],
    stages: list[PoolingStage],
) -> Pooler:
    """A pooler of width 1, with what the folder says of its inputs."""
    if "cls" in modes and not description.architecture.is_encoder:
        raise ModelError(
            "it pools the first token (CLS) of a causal model, which has seen none of the text after it; "
            "choose a model whose attention looks both ways"
        )
    config, prompts = read_transformer_config(folder, task), read_model_config(folder).prompts_by_type()
    roles = ("query", "document") if purpose == "rerank" else ("user",)
    return Pooler(
        purpose=purpose,
        modes=modes,
        stages=tuple(stages),
        width=1,
        max_length=config.max_length(folder, description.architecture.max_context),
        prompts=prompts,
        lower_case=config.do_lower_case,
        template=read_input_template(folder, config, prompts, roles),
    )


def _read_modules(folder: Path) -> list[_Module]:
    if not (folder / MODULES_FILE).exists():
        return []
    modules = convert(read_json_value(folder / MODULES_FILE), list[_Module], MODULES_FILE)
    for module in modules:
        path = PurePosixPath(module.path)
        if path.is_absolute() or ".." in path.parts or not module.path.isprintable():
            raise ModelError(f"{MODULES_FILE} names {module.path!r}, which is not a folder beside it")
        if module.kind == "Transformer" and path.parts:
            raise ModelError(
                f"{MODULES_FILE} keeps the model in {module.path!r}; move those files up beside it"
            )
    return modules


def _module_config(folder: Path, module: _Module) -> dict[str, Any]:
    path = folder / module.path / "config.json"
    if not path.exists():
        raise ModelError(f"it lacks {module.path}/config.json, which {MODULES_FILE} calls for")
    try:
        return read_json(path)
    except ModelError as error:  # which would seem to be about the model's own config.json
        raise ModelError(f"in {module.path}, {error}") from None


def _stages(
    folder: Path, module: _Module, width: int, random_weights: bool, gives_scores: bool
) -> Iterator[PoolingStage]:
    # Only newer versions save a config for Normalize.
    has_config = module.kind in _WITH_CONFIG or (
        module.path and (folder / module.path / "config.json").exists()
    )
    stated = _module_config(folder, module) if has_config else {}
    read, written = (stated.get(f"module_{end}_name") or _VECTOR for end in ("input", "output"))
    if stated.get("use_residual") or read != _VECTOR:
        raise ModelError(
            f"its module {module.path} has a residual or reads tokens, which CISM does not implement"
        )
    if written != _VECTOR and not gives_scores:
        raise ModelError(f"its module {module.path} writes {written!r}, which is not the model's result")
    if module.kind == "Normalize":
        yield Normalize()
    if module.kind not in _WITH_WEIGHTS:
        return
    weights = _StageWeights(None if random_weights else safetensors.read_folder(folder / module.path))
    if module.kind == "LayerNorm":
        yield weights.layer_norm("norm", width, 1e-5)
        return
    dense = convert(stated, _DenseConfig, f"{module.path}/config.json")
    name = dense.activation_function.rpartition(".")[2]
    if name.lower() not in get_args(DenseActivation):
        raise ModelError(f"its module {module.path} has the activation {name}, which CISM does not implement")
    yield weights.dense("linear", width, dense.out_features, cast(DenseActivation, name.lower()))
