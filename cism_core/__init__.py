"""Runs small language models on CPUs. A library that works alone: no HTTP, no asyncio."""

from cism_core.api.errors import (
    CismError,
    ContextLengthError,
    GenerationError,
    ModelError,
    ParameterError,
    PromptError,
    QueueTimeoutError,
    RequestError,
    SchemaError,
    SettingError,
)
from cism_core.api.options import EngineInfo, EngineOptions
from cism_core.api.params import (
    Choice,
    Grammar,
    JsonSchema,
    NamedTool,
    Priority,
    Regex,
    SamplingParams,
    Structure,
    ToolChoice,
)
from cism_core.core import Stats, Step
from cism_core.engine import Engine
from cism_core.host.heap import trim_heap, use_one_heap
from cism_core.host.machine import available_memory, cpu_features, default_threads, kernels, read_bandwidth
from cism_core.loading.checkpoint import open_checkpoint
from cism_core.request import (
    FinishReason,
    Output,
    Request,
    Timings,
    TokenLogprob,
    Usage,
    join_outputs,
    mean_nll,
)
from cism_core.runtime.model import PRECISIONS, estimate_memory
from cism_core.scheduling.sequence import Timeline
from cism_core.spec.chunks import MAX_TOP_LOGPROBS
from cism_core.text.chat import ChatPrompt
from cism_core.text.formats import THINK_CLOSE
from cism_core.text.replies import CallArguments, CallStart, Content, Reasoning, ReplyParser, ReplyPart
from cism_core.text.tokenizer import Tokenizer

__all__ = [
    "MAX_TOP_LOGPROBS",
    "PRECISIONS",
    "THINK_CLOSE",
    "CallArguments",
    "CallStart",
    "ChatPrompt",
    "Choice",
    "CismError",
    "Content",
    "ContextLengthError",
    "Engine",
    "EngineInfo",
    "EngineOptions",
    "FinishReason",
    "GenerationError",
    "Grammar",
    "JsonSchema",
    "ModelError",
    "NamedTool",
    "Output",
    "ParameterError",
    "Priority",
    "PromptError",
    "QueueTimeoutError",
    "Reasoning",
    "Regex",
    "ReplyParser",
    "ReplyPart",
    "Request",
    "RequestError",
    "SamplingParams",
    "SchemaError",
    "SettingError",
    "Stats",
    "Step",
    "Structure",
    "Timeline",
    "Timings",
    "TokenLogprob",
    "Tokenizer",
    "ToolChoice",
    "Usage",
    "available_memory",
    "cpu_features",
    "default_threads",
    "estimate_memory",
    "join_outputs",
    "kernels",
    "mean_nll",
    "open_checkpoint",
    "read_bandwidth",
    "trim_heap",
    "use_one_heap",
]
