"""How a tiny model is described, and the sizes that most of them share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.tiny.weights import make_tensors

_LLAMA = {
    "hidden_size": 96,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
GRANITE = {
    "attention_multiplier": 0.11,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}


def like_llama(model_type, **changes):
    return {"model_type": model_type, **_LLAMA, **changes}


@dataclass(frozen=True)
class Tiny:
    config: dict
    tokenizer: str = "bytes"
    templates: tuple = ("tagged",)
    dtype: str = "BF16"
    shards: int = 1
    generation: dict = field(default_factory=dict)
    tensors: Callable = make_tensors  # from the whole config to its weights, by name
