"""Which files make a model in GGUF: by their first bytes, or by their names in a repository."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from cism_core.api.errors import ModelError

SUFFIX = ".gguf"
_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?F16|F32|MXFP4)(?![A-Z0-9])")


def is_gguf(path: str | Path) -> bool:
    """Whether it is a file that is meant as GGUF. Ollama's have no suffix."""
    with suppress(OSError, ValueError):
        if Path(path).is_file():
            with open(path, "rb") as file:
                return str(path).endswith(SUFFIX) or file.read(4) == b"GGUF"
    return False


def split_files(name: str) -> list[str]:
    """The names of all the files of a model that has a file of this name."""
    if not (split := _SPLIT.search(name)):
        return [name]
    return [_SPLIT.sub(f"-{n + 1:05}-of-{split[2]}", name) for n in range(int(split[2]) or 1)]


def first_files(names: Collection[str]) -> list[str]:
    """The first file of each model among these. A projector or an importance matrix is no model."""
    models = (name for name in names if name.endswith(SUFFIX) and not re.search("mmproj|imatrix.gguf", name))
    return sorted({split_files(name)[0] for name in models})


def quant_of(name: str) -> str:
    """What follows the colon in `OWNER/REPO:QUANT` to mean this file."""
    found = _QUANT.findall(Path(name).name.upper())
    return str(found[-1]) if found else Path(name).name


def files_of_quant(names: Collection[str], quant: str) -> list[str]:
    """The files among a repository's that `quant` means. It may also be a file's name."""
    firsts, wanted = first_files(names), "Q4_K_M" if quant == "latest" else quant.upper()
    fitting = [name for name in firsts if wanted in (quant_of(name).upper(), Path(name).name.upper())]
    if len(fitting) == 1:
        return split_files(fitting[0])
    if not firsts:
        raise ModelError(f"it has no GGUF files; leave out `:{quant}`")
    choices = [Path(name).name for name in fitting] or dict.fromkeys(map(quant_of, firsts))
    raise ModelError(f"it has {len(fitting) or 'no'} files for {quant}; choose from {', '.join(choices)}")
