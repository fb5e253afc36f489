"""Opens a model by its Hugging Face id or folder, and checks all that can be checked cheaply."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from cism_core.api.errors import ModelError
from cism_core.api.options import Progress
from cism_core.loading import pooling, safetensors, text_files
from cism_core.loading.description import Description, describe
from cism_core.loading.folder import MODULES_FILE, OPTIONAL_FILES, REQUIRED_FILES, check_listing
from cism_core.loading.hub import DEFAULT_REVISION, find_snapshot, with_owner
from cism_core.loading.identity import FileVersion, checkpoint_identity, file_version
from cism_core.loading.tensors import balance_head, plain_names, random_tensors, stored_tensors
from cism_core.spec.architecture import Architecture
from cism_core.spec.pooling import Pooler
from cism_core.spec.tensors import Tensors
from cism_core.text.tokenizer import Tokenizer


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """A model's files, checked against each other. No weights have been read."""

    model_id: str  # the Hugging Face id, or the folder's name
    folder: Path
    architecture: Architecture
    tensors: Tensors  # just those that the architecture declares; values are read, and checked, on demand
    random_weights: bool
    identity: str  # changes when the weights, the config or the tokenizer do
    tokenizer: Tokenizer
    token_count: int  # ids from here up are padding in the embedding, with no text
    chat_template: str | None
    bos_id: int | None
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # empty unless the model asks for sampling
    notices: tuple[str, ...]  # what to tell the user at start-up
    tokenizer_digest: str = ""  # of its contents alone, unlike `identity`
    file_versions: dict[str, FileVersion] = {}  # of each file that was read, or would have been if it existed
    pooler: Pooler | None = None  # if it embeds or reranks
    revision: str | None = None  # the branch, tag or commit that was asked for; None for a folder

    def files_changed(self) -> bool:
        """Whether a file has been changed, added or removed since it was opened. Reads none of them."""
        return any(
            file_version(self.folder / name) != version for name, version in self.file_versions.items()
        )


def open_checkpoint(
    model: str | Path,
    *,
    revision: str | None = None,
    local_files_only: bool = False,
    random_weights: bool = False,
    progress: Progress | None = None,
) -> Checkpoint:
    """Finds or downloads a model, and checks its files. Raises `ModelError`.

    A `Path` is always a folder. A string is one if it exists, and otherwise a Hugging Face id, whose
    owner may be left out if only one downloaded model has the name.
    """
    folder = Path(os.path.abspath(os.path.expanduser(model)))
    local = isinstance(model, Path) or (model != "" and os.path.exists(folder))
    model_id = folder.name if local else str(model)
    notices: tuple[str, ...] = ()
    try:
        if not local:
            model_id = with_owner(model_id, revision, weights=not random_weights)
            folder, notices = find_snapshot(
                model_id,
                revision,
                weights=not random_weights,
                local_files_only=local_files_only,
                check=describe,
                progress=progress,
            )
        elif not folder.is_dir():
            raise ModelError("it is not a folder; name the folder that holds config.json and the weights")
        elif revision:
            raise ModelError("it is a folder, which has no revisions; leave out --revision")
        checkpoint = _open_folder(model_id, folder, random_weights, notices)
        return checkpoint if local else replace(checkpoint, revision=revision or DEFAULT_REVISION)
    except ModelError as error:
        raise ModelError(f"Cannot load {model_id!r}: {error}.") from None
    except OSError as error:
        raise ModelError(f"Cannot load {model_id!r}: {error.strerror}.") from None


def _open_folder(model_id: str, folder: Path, random_weights: bool, notices: tuple[str, ...]) -> Checkpoint:
    check_listing(os.listdir(folder), weights=not random_weights)
    # Noted before the files are read, so that a change while they are read is seen later too.
    weight_files = [] if random_weights else safetensors.weight_files(folder)
    watched = (
        *REQUIRED_FILES,
        *OPTIONAL_FILES,
        *weight_files,
        *pooling.module_files(folder, weights=not random_weights),
        *([safetensors.SINGLE_FILE] if weight_files else []),
    )
    file_versions = {name: file_version(folder / name) for name in watched}

    describe(folder)  # a fault in the config is the more telling one
    stored = None if random_weights else plain_names(safetensors.read_folder(folder))
    description = describe(folder, stored or ())
    notices = description.notices + notices
    classifies = pooling.is_classifier(folder, description, stored)
    has_head = not classifies and _has_head(folder, description, stored)
    description = replace(description, architecture=replace(description.architecture, has_head=has_head))
    # A classifier's head is taken out first: every tensor that is left must be the architecture's.
    pooler = pooling.read_classifier(folder, model_id, description, stored) if classifies else None

    if stored is None:
        tensors = random_tensors(description)
        notices += ("Its weights are random: speed and memory are real, and the text is noise.",)
    else:
        tensors = stored_tensors(description, stored)
    if description.family.outsized_final_norm:
        tensors = balance_head(tensors)
    architecture = replace(description.architecture, tied_head=has_head and "head" not in tensors)

    tokenizer = text_files.read_tokenizer(folder)
    # Gemma's tokenizer has an image token that its text models lack: a few such are harmless.
    token_count = min(tokenizer.token_count, architecture.vocab_size)
    if any(token not in tokenizer.special_ids for token in range(token_count, tokenizer.token_count)):
        raise ModelError(
            f"its tokenizer has {tokenizer.token_count:,} tokens and its embedding only "
            f"{architecture.vocab_size:,}; check that they belong together"
        )
    bos_id, eos_ids = text_files.read_ends(folder, tokenizer, token_count)
    try:
        if not classifies and pooling.asks_yes_or_no(folder, model_id, description):
            pooler = pooling.read_yes_or_no(folder, description, tensors, tokenizer)
        elif not classifies:
            pooler = pooling.read_embedder(folder, description, random_weights)
    except ModelError as error:
        if not has_head:
            raise
        notices += (f"It generates text, and cannot embed or rerank: {error}.",)

    return Checkpoint(
        model_id=model_id,
        folder=folder,
        architecture=architecture,
        tensors=tensors,
        random_weights=random_weights,
        identity=checkpoint_identity(
            architecture, [file_versions[name] for name in ("tokenizer.json", *weight_files)]
        ),
        tokenizer=tokenizer,
        token_count=token_count,
        chat_template=text_files.read_chat_template(folder),
        bos_id=bos_id,
        eos_ids=eos_ids,
        sampling_defaults=text_files.read_sampling_defaults(folder),
        notices=notices,
        tokenizer_digest=text_files.digest_tokenizer(folder),
        file_versions=file_versions,
        pooler=pooler,
    )


def _has_head(
    folder: Path, description: Description, stored: dict[str, safetensors.StoredTensor] | None
) -> bool:
    """A decoder that was saved for embedding has no head of its own, and may yet have a tied one."""
    if not description.architecture.has_head:
        return False
    if stored is None or not (folder / MODULES_FILE).exists():
        return True
    return description.config.tie_word_embeddings or f"{description.family.tensors['head']}.weight" in stored
