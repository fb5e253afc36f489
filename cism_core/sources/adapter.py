"""Merges a PEFT LoRA adapter into its base, as `merge_and_unload` would.

It works on the stored names, so of a family it needs only those of the embedding and the head.
"""

import re
from collections import defaultdict
from pathlib import Path

from cism_core.api.errors import ModelError
from cism_core.models.description import Description
from cism_core.sources import safetensors
from cism_core.sources.adapter_config import MERGE_IT_YOURSELF, AdapterConfig
from cism_core.sources.folder import ADAPTER_WEIGHTS_FILE, TEMPLATE_FILES, TOKENIZER_FILES
from cism_core.sources.lora import LowRank, with_updates
from cism_core.sources.safetensors import FLOAT_SIZES, StoredTensor
from cism_core.sources.tensors import family_name, is_unused, same_values
from cism_core.sources.text_files import TextFiles, read_chat_template, text_files_in

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
# PEFT wraps a module, and saves the original under the first two names, or a trained copy under the last.
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


def adapter_text_files(folder: Path, base: Path) -> TextFiles:
    """Where the text files are that come from the adapter and not from its base, by name."""
    if folder == base:
        return {}
    names = [name for name in (*TOKENIZER_FILES, "generation_config.json") if (folder / name).exists()]
    if "tokenizer.json" in names:  # the base's other files might contradict it
        names += TOKENIZER_FILES
    files = {name: folder / name for name in names}
    if read_chat_template(text_files_in(folder)):
        return files | {name: folder / name for name in TEMPLATE_FILES}
    if "tokenizer_config.json" in names and not (base / "chat_template.json").exists():
        files["chat_template.json"] = base / "tokenizer_config.json"  # for the template that it may hold
    return files


def merge_adapter(
    folder: Path, config: AdapterConfig, description: Description, base: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The base's tensors as the adapter changes them. Raises `ModelError` unless all of its own are used."""
    family = description.family
    changes = _Changes(folder, config, description)
    merged = {family_name(name, family): tensor for name, tensor in base.items()}
    embedding, head = (f"{family.tensors.get(part)}.weight" for part in ("embedding", "head"))
    if changes.names() & {embedding, head} and _are_tied(description, merged, embedding, head):
        merged[embedding] = merged[head] = merged.get(embedding) or merged[head]
        changes.tie(embedding, head)

    for name in sorted(changes.names()):
        if name not in merged and is_unused(name, family):
            continue
        if name not in merged:
            raise ModelError(
                f"it changes {name}, which its base does not have; check the base, or {MERGE_IT_YOURSELF}"
            )
        tensor = changes.copies.get(name) or changes.originals.get(name) or merged[name]
        merged[name] = with_updates(tensor, [] if name in changes.copies else changes.updates[name])
    return merged


class _Changes:
    """An adapter's tensors, by the name of the base's tensor that each one changes."""

    def __init__(self, folder: Path, config: AdapterConfig, description: Description) -> None:
        self._config = config
        self._family = description.family
        self.originals: dict[str, StoredTensor] = {}  # replace the base's, and whatever is tied to that
        self.copies: dict[str, StoredTensor] = {}  # replace the base's alone
        self.updates: defaultdict[str, list[LowRank]] = defaultdict(list)

        factors: defaultdict[tuple[str, bool], dict[str, StoredTensor]] = defaultdict(dict)
        for key, tensor in safetensors.read_header(folder / ADAPTER_WEIGHTS_FILE).items():
            key = key.removeprefix(_PREFIX)
            if tensor.dtype not in FLOAT_SIZES:
                raise ModelError(f"{tensor.name!r} is {tensor.dtype!r}, not bf16, fp16 or fp32")
            if factor := _FACTOR.fullmatch(key):
                factors[factor[1], bool(factor[3])][factor[2] or factor[3]] = tensor
            elif ".lora_" in key:
                raise ModelError(f"it holds {key}, which CISM does not merge; {MERGE_IT_YOURSELF}")
            else:
                self._add_whole(key, tensor)
        for (module, is_embedding), pair in factors.items():
            self._add_update(module, is_embedding, pair)
        if not self.names():
            raise ModelError(f"{ADAPTER_WEIGHTS_FILE} holds no tensors; save the adapter again")

    def names(self) -> set[str]:
        """The tensors that are changed."""
        return {*self.originals, *self.copies, *self.updates}

    def tie(self, embedding: str, head: str) -> None:
        """Applies each change of the embedding or the head to both, except for an untied copy."""
        if original := self.originals.get(head) or self.originals.get(embedding):
            self.originals[embedding] = self.originals[head] = original
        self.updates[embedding] = self.updates[head] = self.updates[embedding] + self.updates[head]
        copy = self.copies.get(embedding) or self.copies.get(head)
        if copy and self._config.ensure_weight_tying:
            self.copies[embedding] = self.copies[head] = copy

    def _add_whole(self, key: str, tensor: StoredTensor) -> None:
        wrapper = _WRAPPER.search(key)
        is_copy = wrapper[1] == "modules_to_save" if wrapper else self._config.copies(key)
        name = family_name(_WRAPPER.sub("", key), self._family)
        (self.copies if is_copy else self.originals)[name] = tensor

    def _add_update(self, module: str, is_embedding: bool, pair: dict[str, StoredTensor]) -> None:
        if len(pair) < 2:
            raise ModelError(f"it has only one of the two factors for {module}; save the adapter again")
        a, b, rank = pair["A"], pair["B"], self._config.rank(module)
        if len(a.shape) != 2 or len(b.shape) != 2:
            raise ModelError(f"it adapts {module}, which is not a matrix; {MERGE_IT_YOURSELF}")
        if not a.shape[0] == b.shape[1] == rank:
            raise ModelError(
                f"its factors for {module} have shapes {a.shape} and {b.shape}, where its config says rank "
                f"{rank}; check that they belong together"
            )
        name = family_name(module, self._family)
        transposed = is_embedding or (self._family.transposed and name != self._family.tensors.get("head"))
        self.updates[f"{name}.weight"].append(LowRank(a, b, self._config.scale(module), transposed))


def _are_tied(description: Description, stored: dict[str, StoredTensor], embedding: str, head: str) -> bool:
    held = [stored[name] for name in (embedding, head) if name in stored]
    if not description.config.tie_word_embeddings or not held:
        return False
    return same_values(held[0], held[-1])
