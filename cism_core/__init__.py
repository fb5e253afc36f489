"""Runs small language models on CPUs, with no HTTP and no asyncio. It exports what docs/python.md shows."""

from cism_core.api.errors import (
    AbortedError,
    AudioError,
    CismError,
    ContextLengthError,
    GenerationError,
    GrammarError,
    ModelError,
    ParameterError,
    PictureError,
    PromptError,
    QueueTimeoutError,
    RequestError,
    SchemaError,
    SettingError,
    UnsupportedError,
)
from cism_core.api.options import EngineOptions, LoadOptions
from cism_core.api.params import (
    Choice,
    Grammar,
    Infill,
    JsonSchema,
    NamedTool,
    Priority,
    Regex,
    SamplingParams,
    SourceFile,
)
from cism_core.engine.engine import Engine
from cism_core.engine.load_plan import estimate_footprint
from cism_core.engine.request import Output
from cism_core.host.machine import kernels
from cism_core.runtime.memory import Footprint, estimate_kv_bytes
from cism_core.store.catalog import PreparedModel, find_prepared, list_prepared, remove_model
from cism_core.store.opening import open_checkpoint, outline_model
from cism_core.store.preparing import prepare_folder
from cism_core.text.replies import CallArguments, CallStart, Content, Reasoning, ReplyParser

__all__ = [
    "AbortedError",
    "AudioError",
    "CallArguments",
    "CallStart",
    "Choice",
    "CismError",
    "Content",
    "ContextLengthError",
    "Engine",
    "EngineOptions",
    "Footprint",
    "GenerationError",
    "Grammar",
    "GrammarError",
    "Infill",
    "JsonSchema",
    "LoadOptions",
    "ModelError",
    "NamedTool",
    "Output",
    "ParameterError",
    "PictureError",
    "PreparedModel",
    "Priority",
    "PromptError",
    "QueueTimeoutError",
    "Reasoning",
    "Regex",
    "ReplyParser",
    "RequestError",
    "SamplingParams",
    "SchemaError",
    "SettingError",
    "SourceFile",
    "UnsupportedError",
    "estimate_footprint",
    "estimate_kv_bytes",
    "find_prepared",
    "kernels",
    "list_prepared",
    "open_checkpoint",
    "outline_model",
    "prepare_folder",
    "remove_model",
]
