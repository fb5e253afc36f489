"""A tiny Ministral 3. Its queries grow four times before position 1,100."""

from tests.tiny.model import Tiny, like_llama

MINISTRAL_MODELS = {
    "ministral3": Tiny(
        like_llama(
            "ministral3",
            head_dim=40,
            tie_word_embeddings=True,
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 256,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.3,
            },
        ),
        tokenizer="bytes+bos",
    )
}
