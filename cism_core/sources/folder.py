"""Which files make a model, and why a folder that lacks them is refused."""

import os
from collections.abc import Collection
from pathlib import Path

from cism_core.api.errors import ModelError
from cism_core.sources.gguf.names import first_files, quant_of
from cism_core.sources.safetensors import INDEX_FILE, SINGLE_FILE, weight_files

REQUIRED_FILES = ("config.json", "tokenizer.json")
# What an old BERT has in place of tokenizer.json.
VOCABULARY_FILE = "vocab.txt"
ADDED_TOKENS_FILE = "added_tokens.json"
TEMPLATE_FOLDER = "additional_chat_templates"
# The name of the template in each file. Of two files with one name, the later wins.
JINJA_FILES = {
    "chat_template.jinja": "default",
    f"{TEMPLATE_FOLDER}/default.jinja": "default",
    f"{TEMPLATE_FOLDER}/tool_use.jinja": "tool_use",
}
TEMPLATE_FILES = (*JINJA_FILES, "chat_template.json")
# Those of sentence-transformers.
MODULES_FILE = "modules.json"
TRANSFORMER_CONFIG_FILE = "sentence_bert_config.json"
MODEL_CONFIG_FILE = "config_sentence_transformers.json"
SENTENCE_FILES = (TRANSFORMER_CONFIG_FILE, MODEL_CONFIG_FILE, MODULES_FILE)
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
OPTIONAL_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
    *SENTENCE_FILES,
    PREPROCESSOR_FILE,
    PROCESSOR_FILE,
    INDEX_FILE,
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# All that says how text becomes tokens, and how a reply is drawn and ended.
TEXT_FILES = ("config.json", "generation_config.json", *TOKENIZER_FILES, *TEMPLATE_FILES)
# Those of PEFT.
ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# Those of a prepared folder.
MANIFEST_FILE = "cism.json"
PACKED_FILE = "packed.weights"
TOWER_FILE = "tower.weights"
TABLE_FILE = "table.safetensors"
PREPARE_AGAIN = "copy the folder again, or make it again with `cism prepare`"
WRITE_A_TOKENIZER = (
    "it has no tokenizer.json; copy the base model's, or write one with the save_pretrained of its fast "
    "tokenizer"
)


def is_model_folder(folder: str | Path) -> bool:
    """Whether a folder is meant as a model, by the names of its files. Opening it may yet fail."""
    marks = ("config.json", ADAPTER_CONFIG_FILE, MANIFEST_FILE)
    return any(os.path.isfile(Path(folder, name)) for name in marks)


def is_adapter(names: Collection[str]) -> bool:
    """Whether a folder or repository with these files is an adapter, with whole weights beside it or not."""
    has_factors = ADAPTER_WEIGHTS_FILE in names or "adapter_model.bin" in names
    return ADAPTER_CONFIG_FILE in names and (has_factors or not has_weights(names))


def is_prepared(names: Collection[str]) -> bool:
    """Whether a folder with these files is, or is what remains of, one that `cism prepare` wrote."""
    return (MANIFEST_FILE in names or PACKED_FILE in names) and not has_weights(names)


def tokenizer_file(names: Collection[str]) -> str:
    """Which file holds, or should hold, the vocabulary of a folder or repository with these files."""
    return VOCABULARY_FILE if VOCABULARY_FILE in names and "tokenizer.json" not in names else "tokenizer.json"


def needed_weights(folder: Path, names: Collection[str]) -> list[str]:
    """The files that should hold the weights of a model or an adapter whose files are `names`."""
    return [ADAPTER_WEIGHTS_FILE] if is_adapter(names) else weight_files(folder)


def check_listing(names: Collection[str], *, weights: bool) -> None:
    """Refuses a folder or repository by its file names alone."""
    if is_prepared(names):  # a folder never gets here
        raise ModelError("it is a prepared folder; fetch it with `hf download --local-dir`, and name that")
    if is_adapter(names):
        if weights and ADAPTER_WEIGHTS_FILE not in names:
            raise ModelError(
                f"it is an adapter without {ADAPTER_WEIGHTS_FILE}; save it again with save_pretrained, "
                "since pickled weights can run code when read"
            )
        return
    if not has_weights(names) and (weights or "config.json" not in names):
        if firsts := first_files(names):
            raise ModelError(
                f"it holds only GGUF weights; name one of those files, or add :{quant_of(firsts[0])} or the "
                "like to a repository's name"
            )
        if any(name.startswith("pytorch_model") or name.endswith((".pt", ".pth")) for name in names):
            raise ModelError(
                "it holds only pickled weights, which can run code when read; name a safetensors copy, "
                "or make one with save_pretrained"
            )
    if "config.json" not in names:
        raise ModelError("it has no config.json; name a model in the transformers layout")
    if weights and not has_weights(names):
        raise ModelError(f"it has no {SINGLE_FILE}; add the weights, or use --random-weights")
    if tokenizer_file(names) not in names:
        raise ModelError(WRITE_A_TOKENIZER)


def has_weights(names: Collection[str]) -> bool:
    """Whether a model's whole weights are among these files."""
    return SINGLE_FILE in names or INDEX_FILE in names
