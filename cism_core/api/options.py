"""How an engine is loaded and set up, and what it reports about itself.

An option is a field that is annotated with an `Option`. The server derives its flag, variable, help and
`create_app` keyword from that, and its range from the field's type.
"""

import math
from collections.abc import Callable
from typing import Annotated, Literal, TypedDict, get_args

import msgspec
from msgspec import Meta
from msgspec.inspect import FloatType, IntType, UnionType, type_info

from cism_core.api.errors import SettingError
from cism_core.api.params import MAX_SPEC_K

MAX_DEFAULT_KV_MB = 4096
MAX_THREADS = 256

Precision = Literal["fp32", "int8", "int6", "hybrid-int4", "hybrid-fp4"]
ActPrecision = Literal["int8", "fp32"]
Capability = Literal[
    "completion",
    "chat",
    "tools",
    "thinking",
    "infill",
    "vision",
    "embedding",
    "rerank",
    "classification",
    "transcription",
]
KvPrecision = Literal["fp16", "fp32", "int8"]
ThreadCount = Annotated[int, Meta(ge=1, le=MAX_THREADS)]
DraftLength = Annotated[int, Meta(ge=0, le=MAX_SPEC_K)]
Progress = Callable[[str, float], None]  # told a stage of a load, and the fraction of it that is done

_Count = Annotated[int, Meta(ge=1)]
_Budget = Annotated[int, Meta(ge=0)]
_Wait = Annotated[float, Meta(gt=0)]
_Megabytes = Annotated[float, Meta(gt=0, le=2**30)]


PRECISIONS: tuple[Precision, ...] = get_args(Precision)
# Those of fewer than 8 bits, which are calibrated on text that the model writes.
NARROW_PRECISIONS: tuple[Precision, ...] = ("int6", "hybrid-int4", "hybrid-fp4")
DEFAULT_PRECISION: Precision = "int8"


class Option(msgspec.Struct, frozen=True):
    """Describes a field as an option of the command line."""

    group: str  # its heading in `--help`
    value_name: str  # empty for a switch
    help: str  # a switch that is on by default has the flag `--no-NAME`, which this describes


class LoadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What only a new load can change. Each is an argument of `Engine.from_pretrained`."""

    precision: Annotated[
        Precision | None,
        Option(
            "model",
            "NAME",
            f"of the weights: {', '.join(PRECISIONS)} (default: int8, or a prepared folder's own)",
        ),
    ] = None
    act_precision: Annotated[
        ActPrecision | None,
        Option("model", "NAME", "of the activations: int8 (usual with quantised weights) or fp32"),
    ] = None
    kv_precision: Annotated[
        KvPrecision | None,
        Option(
            "model",
            "NAME",
            "of the KV cache: int8, fp16 or fp32 (default: int8 unless packing measured it to do harm, and "
            "then fp16; fp32 for fp32 weights)",
        ),
    ] = None
    revision: Annotated[str | None, Option("model", "REVISION", "branch, tag or commit on Hugging Face")] = (
        None
    )
    local_files_only: Annotated[bool, Option("model", "", "never download")] = False
    random_weights: Annotated[
        bool, Option("model", "", "build the model from its config and tokenizer alone, to size a machine")
    ] = False
    threads: Annotated[
        ThreadCount | None,
        Option("machine", "N", "compute threads (default: the physical cores that this process may use)"),
    ] = None
    kernel: Annotated[
        str,
        Option("machine", "NAME", "instruction set: auto, portable, avx2 and others that `cism info` lists"),
    ] = "auto"


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What can be changed without loading the weights again. Raises `SettingError`."""

    context_length: Annotated[
        _Count | None, Option("model", "TOKENS", "limit on prompt plus output (default: the model's own)")
    ] = None
    chat_template: Annotated[
        str | None, Option("model", "FILE", "Jinja template to use in place of the model's")
    ] = None
    kv_cache_mb: Annotated[
        _Megabytes | None,
        Option(
            "machine",
            "MB",
            f"KV cache of each model (default: up to a quarter of free memory, or {MAX_DEFAULT_KV_MB})",
        ),
    ] = None
    max_batch: Annotated[_Count, Option("scheduling", "N", "sequences that run at once")] = 32
    max_batch_tokens: Annotated[_Count, Option("scheduling", "TOKENS", "tokens in a step")] = 1024
    prefill_chunk_tokens: Annotated[
        _Count, Option("scheduling", "TOKENS", "most tokens of one prompt in a step")
    ] = 512
    max_wait: Annotated[
        _Wait, Option("scheduling", "SECONDS", "wait after which a request rises in priority")
    ] = 30.0
    queue_timeout: Annotated[
        _Wait, Option("scheduling", "SECONDS", "wait for a first step after which the answer is 503")
    ] = math.inf
    prefix_cache: Annotated[bool, Option("scheduling", "", "compute every prompt afresh")] = True
    spec_k: Annotated[
        DraftLength | None,
        Option("scheduling", "N", "most draft tokens a step; 0 is off (default: draft while it pays)"),
    ] = None
    draft_model: Annotated[
        str | None, Option("scheduling", "MODEL", "small model with the same vocabulary, to draft tokens")
    ] = None
    prompt_cache_dir: Annotated[
        str | None,
        Option("machine", "FOLDER", "keep the prefix cache here too, so that it outlasts a restart"),
    ] = None
    prompt_cache_mb: Annotated[_Megabytes, Option("machine", "MB", "most that the folder may hold")] = 4096
    thinking_budget: Annotated[
        _Budget | None,
        Option("model", "TOKENS", "most tokens of thought, for requests that set no budget"),
    ] = None

    def __post_init__(self) -> None:
        _check_ranges(self)
        if self.prompt_cache_dir and not self.prefix_cache:
            raise SettingError("prompt_cache_dir keeps the prefix cache on disk, so that must be on.")

    @property
    def step_tokens(self) -> int:
        """The most of one sequence's known tokens that a step computes."""
        return min(self.max_batch_tokens, self.prefill_chunk_tokens)


class EngineKeywords(TypedDict, total=False):
    """The fields of `EngineOptions`, as editors and type checkers need them for `**options`."""

    context_length: int | None
    chat_template: str | None
    kv_cache_mb: float | None
    max_batch: int
    max_batch_tokens: int
    prefill_chunk_tokens: int
    max_wait: float
    queue_timeout: float
    prefix_cache: bool
    spec_k: int | None
    draft_model: str | None
    prompt_cache_dir: str | None
    prompt_cache_mb: float
    thinking_budget: int | None


class EngineInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine has loaded, and how it is set up."""

    model_id: str
    revision: str | None
    architecture: str
    random_weights: bool
    precision: str
    act_precision: str
    quantization: str
    kernel: str
    threads: int
    fingerprint: str  # changes whenever the same request could give different bits
    weight_bytes: int
    weight_mb: float
    kv_bytes_per_token: int
    context_length: int
    block_size: int
    num_blocks: int
    max_batch_tokens: int
    prefill_chunk_tokens: int
    notices: tuple[str, ...]  # what to tell the user at start-up
    draft_model: str | None = None
    capabilities: tuple[Capability, ...] = ()
    kv_precision: str = "fp16"
    state_bytes: int = 0  # what a recurrent model keeps for each sequence, however long
    cache_bytes: int = 0  # the most that keys, values and states may take
    labels: tuple[str, ...] = ()  # of a classifier
    divergence: float | None = None  # from fp32, as it was measured while packing, at default settings
    divergence_metric: str | None = None  # "kl", "cosine" or "score"


def _check_ranges(options: msgspec.Struct) -> None:
    """Checks each number against its type's bounds. `msgspec.convert` would refuse numpy's numbers."""
    for field, value in zip(msgspec.structs.fields(options), msgspec.structs.astuple(options), strict=True):
        kind = type_info(field.type)
        if isinstance(kind, UnionType):
            kind = kind.types[0]
        if value is None or not isinstance(kind, IntType | FloatType):
            continue
        # Each comparison is written so that NaN fails it.
        if kind.gt is not None and not value > kind.gt:
            raise SettingError(f"{field.name} must be above {kind.gt}, not {value}.")
        if kind.ge is not None and not value >= kind.ge:
            raise SettingError(f"{field.name} must be at least {kind.ge}, not {value}.")
        if kind.le is not None and not value <= kind.le:
            raise SettingError(f"{field.name} must be at most {kind.le}, not {value}.")
