"""Which files make a model, and why a folder that lacks them is refused."""

import os
from collections.abc import Collection
from pathlib import Path

from cism_core.api.errors import ModelError
from cism_core.loading.safetensors import INDEX_FILE, SINGLE_FILE

REQUIRED_FILES = ("config.json", "tokenizer.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
# Those of sentence-transformers.
MODULES_FILE = "modules.json"
TRANSFORMER_CONFIG_FILE = "sentence_bert_config.json"
MODEL_CONFIG_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (TRANSFORMER_CONFIG_FILE, MODEL_CONFIG_FILE, MODULES_FILE)
OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    *SENTENCE_FILES,
    INDEX_FILE,
)
USE_THE_ORIGINAL = "name the safetensors original instead, which CISM quantises itself"


def is_model_folder(folder: str | Path) -> bool:
    """Whether a folder is meant as a model, by the names of its files. Opening it may yet fail."""
    return os.path.isfile(Path(folder, "config.json"))


def check_listing(names: Collection[str], *, weights: bool) -> None:
    """Refuses a folder or repository by its file names alone."""
    has_weights = SINGLE_FILE in names or INDEX_FILE in names
    if not has_weights and (weights or "config.json" not in names):
        if "adapter_config.json" in names:
            raise ModelError(
                "it holds only an adapter; merge it into its base model with PEFT's merge_and_unload, "
                "and save the result as safetensors"
            )
        if any(name.endswith(".gguf") for name in names):
            raise ModelError(f"it holds only GGUF weights; {USE_THE_ORIGINAL}")
        if any(name.startswith("pytorch_model") or name.endswith((".pt", ".pth")) for name in names):
            raise ModelError(
                "it holds only pickled weights, which can run code when read; name a safetensors copy, "
                "or make one with save_pretrained"
            )
    if "config.json" not in names:
        raise ModelError("it has no config.json; name a model in the transformers layout")
    if weights and not has_weights:
        raise ModelError(f"it has no {SINGLE_FILE}; add the weights, or use --random-weights")
    if "tokenizer.json" not in names:
        raise ModelError(
            "it has no tokenizer.json; copy the base model's, or write one with the save_pretrained "
            "of its fast tokenizer"
        )
