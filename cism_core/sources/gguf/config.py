"""From a GGUF file's metadata to the config.json of its original.

What the converter does not record takes the value that llama.cpp gives it.
"""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from cism_core.api.errors import ModelError
from cism_core.files import convert
from cism_core.models.config import HeadSize, Size
from cism_core.sources.gguf.header import Header

_Json = dict[str, Any]
_Count = Annotated[int, msgspec.Meta(ge=0, le=4096)]


class _Stated(msgspec.Struct, kw_only=True):
    """The keys under the architecture's name, with underscores for dots."""

    block_count: HeadSize
    nextn_predict_layers: _Count = 0
    context_length: Size
    embedding_length: Size
    embedding_length_per_layer_input: _Count = 0
    feed_forward_length: Size | Annotated[list[Size], msgspec.Meta(min_length=1)]
    hidden_activation: str | None = None
    attention_head_count: HeadSize
    attention_head_count_kv: _Count | Annotated[list[_Count], msgspec.Meta(min_length=1)] = 0
    attention_key_length: HeadSize | None = None
    attention_key_length_swa: HeadSize | None = None
    attention_layer_norm_rms_epsilon: float | None = None
    attention_layer_norm_epsilon: float | None = None
    attention_sliding_window: int = 0
    attention_sliding_window_pattern: int | list[bool] | None = None
    attention_shared_kv_layers: _Count = 0
    attention_rope_pattern: list[bool] | None = None
    attention_recurrent_layers: list[bool] | None = None
    attention_scale: float | None = None
    attention_temperature_scale: float | None = None
    attention_causal: bool | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    rope_dimension_count: HeadSize | None = None
    rope_freq_base: float | None = None
    rope_freq_base_swa: float = 10_000.0
    rope_scaling_type: str = "none"
    rope_scaling_factor: float | None = None
    rope_scaling_original_context_length: int | None = None
    rope_scaling_finetuned: bool = True
    rope_scaling_attn_factor: float | None = None
    rope_scaling_yarn_attn_factor: float | None = None
    rope_scaling_yarn_beta_fast: float | None = None
    rope_scaling_yarn_beta_slow: float | None = None
    rope_scaling_yarn_truncate: bool | None = None
    rope_scaling_yarn_log_multiplier: float | None = None
    expert_count: _Count = 0
    expert_used_count: _Count = 0
    expert_feed_forward_length: int = 0
    expert_shared_feed_forward_length: int = 0
    leading_dense_block_count: _Count = 0
    full_attention_interval: int = 4
    shortconv_l_cache: int = 3
    ssm_conv_kernel: int = 0
    ssm_state_size: int = 0
    ssm_group_count: int = 0
    ssm_inner_size: int = 0
    ssm_time_step_rank: HeadSize = 1
    classifier_output_labels: list[str] | None = None
    classifier_pooling_type: int | None = None


class _File:
    """A header, with what several architectures work out from it."""

    def __init__(self, header: Header, name: str) -> None:
        self.name, self.tensors = name, header.tensors
        own = {
            key.removeprefix(f"{name}.").replace(".", "_"): value
            for key, value in header.fields.items()
            if key.startswith(f"{name}.")
        }
        self.stated = stated = convert(own, _Stated, "its metadata")
        self.layers = stated.block_count - stated.nextn_predict_layers
        self.head_size = stated.attention_key_length or stated.embedding_length // stated.attention_head_count
        self.kv_heads = self.per_layer(stated.attention_head_count_kv)

    def per_layer(self, value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value] * max(self.layers, 1)

    def has(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def values(self, name: str) -> list[float]:
        tensor = self.tensors.get(f"{name}.weight")
        return tensor.rows(0, tensor.shape[0]).reshape(-1).tolist() if tensor else []

    def rope(self, theta: float = 10_000.0) -> _Json:
        stated, kind = self.stated, self.stated.rope_scaling_type
        section: _Json = {
            "rope_type": "default" if kind == "none" else kind,
            "rope_theta": stated.rope_freq_base or theta,
            "factor": stated.rope_scaling_factor,
            "original_max_position_embeddings": stated.rope_scaling_original_context_length,
            "attention_factor": stated.rope_scaling_yarn_attn_factor or stated.rope_scaling_attn_factor,
            "beta_fast": stated.rope_scaling_yarn_beta_fast,
            "beta_slow": stated.rope_scaling_yarn_beta_slow,
            "truncate": stated.rope_scaling_yarn_truncate,
        }
        if short := self.values("rope_factors_short"):
            long = self.values("rope_factors_long")
            section |= {"rope_type": "longrope", "short_factor": short, "long_factor": long}
        elif divisors := self.values("rope_freqs"):
            section |= {"rope_type": "divided", "short_factor": divisors}
        if self.name in ("phi3", "qwen35") and stated.rope_dimension_count and self.head_size:
            # The half keeps the width from being rounded down.
            section["partial_rotary_factor"] = min(1, (stated.rope_dimension_count + 0.5) / self.head_size)
        return {name: value for name, value in section.items() if value is not None}

    def two_ropes(self, far: _Json) -> _Json:
        near = {"rope_type": "default", "rope_theta": self.stated.rope_freq_base_swa}
        return {"full_attention": far, "sliding_attention": near}

    def proportional_rope(self) -> _Json:
        """The converter stills the slowest channels with huge divisors."""
        divisors = self.values("rope_freqs") or [1.0]
        share = min(1, (divisors.count(1.0) + 0.5) / len(divisors))
        theta = self.stated.rope_freq_base
        return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share}

    def layer_types(self, recurrent: str) -> list[str]:
        slides = self.per_layer(self.stated.attention_sliding_window_pattern)
        return [
            recurrent if not heads else "sliding_attention" if sliding else "full_attention"
            for heads, sliding in zip(self.kv_heads, slides, strict=False)
        ]


def _llama(file: _File) -> _Json:
    if file.stated.expert_count:
        raise ModelError("it is a mixture of experts like Mixtral, which CISM does not run")
    return {"model_type": "llama"}


def _mistral3(file: _File) -> _Json:
    scaling = {
        "mscale": 1.0,
        "mscale_all_dim": file.stated.rope_scaling_yarn_log_multiplier,
        "llama_4_scaling_beta": file.stated.attention_temperature_scale,
    }
    return {"model_type": "ministral3", "rope_parameters": file.rope() | scaling}


def _gemma(file: _File) -> _Json:
    stated, is_second = file.stated, file.name == "gemma2"
    is_27b = file.layers == (46 if is_second else 62)
    return {
        "model_type": "gemma2" if is_second else "gemma3_text",
        "query_pre_attn_scalar": stated.embedding_length / stated.attention_head_count
        if is_27b
        else file.head_size,
        "attn_logit_softcapping": stated.attn_logit_softcapping,
        "final_logit_softcapping": stated.final_logit_softcapping,
        "sliding_window_pattern": stated.attention_sliding_window_pattern or 6,
        "rope_parameters": file.rope() if is_second else file.two_ropes(file.rope(1e6)),
        "use_bidirectional_attention": file.name == "gemma-embedding",
    }


def _gemma4(file: _File) -> _Json:
    stated, sizes = file.stated, file.per_layer(file.stated.feed_forward_length)
    kinds = file.layer_types("full_attention")
    return {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "head_dim": stated.attention_key_length_swa,
        "per_layer_config": {
            str(number): {"num_key_value_heads": file.kv_heads[number]}
            | ({"head_dim": file.head_size} if kind == "full_attention" else {})
            for number, kind in enumerate(kinds)
        },
        "rope_parameters": file.two_ropes(file.proportional_rope()),
        "num_kv_shared_layers": stated.attention_shared_kv_layers,
        "use_double_wide_mlp": max(sizes) > min(sizes),
        "hidden_size_per_layer_input": stated.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": file.tensors["token_embd.weight"].shape[0],
        "final_logit_softcapping": stated.final_logit_softcapping,
        "enable_moe_block": stated.expert_count > 0,
    }


def _gpt2(file: _File) -> _Json:
    return {"model_type": "gpt2", "n_positions": file.stated.context_length} | _eps(
        file, "layer_norm_epsilon"
    )


def _granite(file: _File) -> _Json:
    stated, size = file.stated, min(file.per_layer(file.stated.feed_forward_length))
    config: _Json = {
        "model_type": "granite",
        "attention_multiplier": stated.attention_scale or max(file.head_size, 1) ** -0.5,
        "embedding_multiplier": stated.embedding_scale,
        "residual_multiplier": stated.residual_scale,
        "logits_scaling": stated.logit_scale,
        "num_local_experts": stated.expert_count,
        "num_experts_per_tok": stated.expert_used_count,
        "shared_intermediate_size": stated.expert_shared_feed_forward_length,
    }
    if file.name != "granitehybrid" and stated.expert_count:
        return config | {"model_type": "granitemoeshared"}
    if file.name != "granitehybrid":
        return config | {"intermediate_size": stated.expert_shared_feed_forward_length or size}
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": file.layer_types("mamba"),
        "position_embedding_type": "rope" if stated.rope_scaling_finetuned else "nope",
        "mamba_n_heads": stated.ssm_time_step_rank,
        "mamba_n_groups": stated.ssm_group_count,
        "mamba_d_state": stated.ssm_state_size,
        "mamba_d_conv": stated.ssm_conv_kernel,
        "mamba_expand": stated.ssm_inner_size // stated.embedding_length,
        "mamba_conv_bias": file.has("ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("ssm_in.bias"),
    }


def _lfm(file: _File) -> _Json:
    stated = file.stated
    config = _eps(file, "norm_eps") | {
        "model_type": file.name.replace("moe", "_moe"),
        "layer_types": file.layer_types("conv"),
        "conv_L_cache": stated.shortconv_l_cache,
        "conv_bias": file.has("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
        "num_experts": stated.expert_count,
        "num_experts_per_tok": stated.expert_used_count,
        "moe_intermediate_size": stated.expert_feed_forward_length,
        "num_dense_layers": stated.leading_dense_block_count,
        "use_expert_bias": file.has("exp_probs_b.bias"),
    }
    if file.name != "lfm3":
        return config
    return config | {
        "rope_parameters": file.two_ropes(file.proportional_rope()),
        "use_sandwich_norm": file.has("post_ffw_norm.weight"),
        "use_attention_gate": file.has("attn_gate.weight"),
    }


def _qwen3_5(file: _File) -> _Json:
    stated = file.stated
    flags = (stated.attention_recurrent_layers or [])[: file.layers]
    return {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in flags] or None,
        "full_attention_interval": stated.full_attention_interval,
        "linear_conv_kernel_dim": stated.ssm_conv_kernel,
        "linear_key_head_dim": stated.ssm_state_size,
        "linear_num_key_heads": stated.ssm_group_count,
        "linear_num_value_heads": stated.ssm_time_step_rank,
        "linear_value_head_dim": stated.ssm_inner_size // stated.ssm_time_step_rank,
    }


def _bert(file: _File) -> _Json:
    """RoBERTa's unused positions are cut off, which makes it a BERT. DistilBERT has no types of token."""
    types = file.tensors.get("token_types.weight")
    config = _eps(file, "layer_norm_eps") | {"type_vocab_size": types.shape[0] if types else 0}
    if types and len(types.shape) == 1:
        config["type_vocab_size"] = 1
    if file.name == "nomic-bert":
        return config | {"model_type": "nomic_bert"}
    if types:
        return config | {"model_type": "bert"}
    return {"model_type": "distilbert", "hidden_dim": file.stated.feed_forward_length}


def _modernbert(file: _File) -> _Json:
    stated = file.stated
    return _eps(file, "norm_eps") | {
        "model_type": "modernbert",
        "hidden_activation": stated.hidden_activation or "gelu",
        "local_attention": stated.attention_sliding_window,
        "global_attn_every_n_layers": stated.attention_sliding_window_pattern or 3,
        "rope_parameters": file.two_ropes(file.rope(160_000.0)),
        "norm_bias": file.has("ffn_norm.bias"),
        "classifier_pooling": "cls" if stated.classifier_pooling_type == 2 else "mean",
    }


def _eps(file: _File, name: str) -> _Json:
    eps = file.stated.attention_layer_norm_rms_epsilon or file.stated.attention_layer_norm_epsilon
    return {name: eps} if eps else {}


_ARCHITECTURES: dict[str, Callable[[_File], _Json]] = {
    "llama": _llama,
    "smollm3": lambda file: {
        "model_type": "smollm3",
        "no_rope_layers": list(map(int, file.stated.attention_rope_pattern or ())) or None,
    },
    "mistral3": _mistral3,
    "qwen2": lambda _: {"model_type": "qwen2"},
    **dict.fromkeys(("qwen3", "qwen3vl"), lambda _: {"model_type": "qwen3"}),
    "qwen35": _qwen3_5,
    **dict.fromkeys(("gemma2", "gemma3", "gemma-embedding"), _gemma),
    "gemma4": _gemma4,
    "phi3": lambda _: {"model_type": "phi3"},
    "gpt2": _gpt2,
    **dict.fromkeys(("granite", "granitemoe", "granitehybrid"), _granite),
    **dict.fromkeys(("lfm2", "lfm2moe", "lfm3"), _lfm),
    **dict.fromkeys(("bert", "nomic-bert"), _bert),
    "modern-bert": _modernbert,
}


def architecture_name(header: Header) -> str:
    """llama.cpp's name for the family. Raises `ModelError` unless the file is a model that CISM runs."""
    name, kind = header.fields.get("general.architecture"), header.fields.get("general.type", "model")
    if kind != "model" or name == "clip":
        raise ModelError(
            f"it is a GGUF file of the type {str(kind)[:80]!r}, and no model; name the model's own file"
        )
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise ModelError(
            f"its GGUF architecture is {str(name)[:80]!r}; choose one of {', '.join(sorted(_ARCHITECTURES))}"
        )
    if folded := [key for key in header.fields if "hadamard" in key]:
        raise ModelError(f"it sets {folded[0]!r}, which CISM does not implement; choose another file")
    if "token_embd.weight" not in header.tensors:
        raise ModelError("its weights lack token_embd.weight; download it again")
    return name


def config_of(header: Header) -> _Json:
    """The config under transformers' names."""
    file = _File(header, architecture_name(header))
    stated = file.stated
    config = _eps(file, "rms_norm_eps") | {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": stated.embedding_length,
        "intermediate_size": min(file.per_layer(stated.feed_forward_length)),
        "num_hidden_layers": file.layers,
        "num_attention_heads": stated.attention_head_count,
        "num_key_value_heads": max(file.kv_heads) or stated.attention_head_count,
        "head_dim": file.head_size,
        "max_position_embeddings": stated.context_length,
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": file.has("attn_output.bias"),
        "mlp_bias": file.has("ffn_down.bias"),
        "sliding_window": stated.attention_sliding_window or None,
        "rope_parameters": file.rope(),
        "is_causal": stated.attention_causal,
    }
    if classifier := header.tensors.get("cls.output.weight"):
        count = classifier.shape[0] if len(classifier.shape) > 1 else 1
        labels = stated.classifier_output_labels or [f"LABEL_{n}" for n in range(min(count, 1 << 16))]
        config["id2label"] = dict(enumerate(labels))
    return config | _ARCHITECTURES[file.name](file)
