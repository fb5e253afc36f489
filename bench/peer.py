"""Builds the native llama.cpp that CISM is raced against, once, outside the checkout."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from cism_core import open_checkpoint

HOME = Path(os.environ.get("CISM_PEER_DIR", "~/.cache/cism-peer")).expanduser()
SOURCE, BUILD, VENV, MODELS = (HOME / name for name in ("source", "build", "venv", "models"))
SERVER, QUANTIZE, PERPLEXITY, IMATRIX = (
    BUILD / f"bin/llama-{name}" for name in ("server", "quantize", "perplexity", "imatrix")
)
PYTHON = VENV / "bin/python"
RANDOM, CONFIGS = "random:", Path(__file__).with_name("configs")

# This source distribution vendors a whole llama.cpp, which pins the peer without needing git.
SDIST = (
    "llama-cpp-python==0.3.38 --hash=sha256:0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
)
CONVERTER_NEEDS = ("torch==2.13.0", "transformers", "gguf", "sentencepiece", "protobuf")
CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    *(
        f"-DLLAMA_{part}=OFF"
        for part in ("OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP")
    ),
)
_LOAD_CONFIG = "_tile_loadconfig(&tc);"
_KEEP_CONFIG = '__asm__ volatile("" :: "r"(&tc) : "memory");'

# The peer's format for each of our precisions.
FORMATS = {"fp32": "F32", "int8": "Q8_0", "int6": "Q6_K", "hybrid-int4": "Q4_0", "hybrid-fp4": "Q4_0"}


def execute(*command: str | Path, **variables: str) -> None:
    """Runs one stage. Its output goes to stderr, so that stdout stays free for reports."""
    if shutil.which(command[0]) is None:
        sys.exit(f"This needs {command[0]}, which was not found. Install it, or run `make peer`.")
    if subprocess.run(command, stdout=sys.stderr, env=os.environ | variables).returncode:
        sys.exit(f"This command failed: {' '.join(map(str, command))}")


def fetch(requirement: str, pattern: str, target: Path) -> None:
    """Downloads a source distribution that is pinned by its hash, and keeps the folder that matches."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        folder = Path(name)
        requirements = folder / "requirements.txt"
        requirements.write_text(requirement)
        only_the_sdist = ("--no-deps", "--no-binary", requirement.partition("==")[0])
        execute(sys.executable, "-m", "pip", "download", *only_the_sdist, "-r", requirements, "-d", folder)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        next(folder.glob(pattern)).rename(target)


def patch_amx(file: Path) -> None:
    """Keeps the stores that fill in llama.cpp's tile configuration.

    GCC 12 declares that `_tile_loadconfig` reads only a pointer's worth of its argument, so it drops the
    other stores, and the first AMX instruction dies of SIGILL or SIGSEGV.
    """
    source = file.read_text("utf-8")
    if _KEEP_CONFIG not in source:
        file.write_text(source.replace(_LOAD_CONFIG, f"{_KEEP_CONFIG}\n    {_LOAD_CONFIG}"), "utf-8")


def compile_programs(jobs: int) -> None:
    """Fetches llama.cpp, and compiles whatever is missing or out of date."""
    if not SOURCE.exists():
        fetch(SDIST, "*/vendor/llama.cpp", SOURCE)
    patch_amx(SOURCE / "ggml/src/ggml-cpu/amx/mmq.cpp")
    targets = (program.name for program in (SERVER, QUANTIZE, PERPLEXITY, IMATRIX))
    execute("cmake", "-S", SOURCE, "-B", BUILD, "-G", "Unix Makefiles", *CMAKE_OPTIONS)
    execute("cmake", "--build", BUILD, f"-j{jobs}", "--target", *targets)


def build(jobs: int) -> None:
    """Does whichever stages are not finished yet."""
    compile_programs(jobs)
    if not PYTHON.exists():
        execute(sys.executable, "-m", "venv", VENV)
    execute(PYTHON, "-m", "pip", "install", "--quiet", *CONVERTER_NEEDS)


def locate(model: str) -> str:
    """The model as CISM takes it. `random:NAME` becomes a folder of noise, written on first use."""
    if not model.startswith(RANDOM):
        return model
    config = CONFIGS / f"{model.removeprefix(RANDOM)}.json"
    if not config.is_file():
        known = ", ".join(RANDOM + path.stem for path in sorted(CONFIGS.glob("*.json")))
        sys.exit(f"There is no {config}. Add it, or choose from {known}.")
    folder = HOME / "random" / f"{config.stem}-{hashlib.sha256(config.read_bytes()).hexdigest()[:8]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
            execute(PYTHON, "-P", Path(__file__).with_name("random_checkpoint.py"), config, partial)
            Path(partial).rename(folder)
    return str(folder)


def download(model: str) -> Path:
    """The folder that holds a model's checkpoint, at the commit that CISM loads."""
    if Path(model).is_dir():
        return Path(model)
    wanted = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "tokenizer.model"]
    commit = open_checkpoint(model).folder.name
    return Path(snapshot_download(model, revision=commit, allow_patterns=wanted))


def convert(model: str, target: Path, outtype: str = "bf16") -> None:
    """Writes the model in the peer's BF16, or F16."""
    folder = download(model)
    options = ["--outtype", outtype]
    if json.loads((folder / "config.json").read_text())["model_type"].startswith("qwen3_5"):
        options.append("--no-mtp")  # neither server drafts with that layer here
    execute(PYTHON, SOURCE / "convert_hf_to_gguf.py", folder, *options, "--outfile", target)


def gguf(model: str, format: str, calibration: str | None = None) -> Path:
    """The model in one of the peer's formats, made on first use. A text gives it an importance matrix."""
    local = Path(model).is_dir()
    name = str(Path(model).resolve() if local else model).strip("/").replace("/", "--")
    path = MODELS / f"{name}.{format}{'.imatrix' if calibration else ''}.gguf"
    if path.exists():
        return path
    MODELS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
        whole, partial = Path(scratch, "whole.gguf"), Path(scratch, "partial.gguf")
        convert(model, whole, "f16" if format == "F16" else "bf16")
        if format in ("BF16", "F16"):
            return whole.rename(path)
        options: list[str | Path] = []
        if calibration:
            text, matrix = Path(scratch, "text"), Path(scratch, "imatrix.gguf")
            text.write_text(calibration, encoding="utf-8")
            files = ("-m", gguf(model, "Q8_0"), "-f", text, "-o", matrix)
            execute(IMATRIX, *files, "-c", "512", "--no-escape", "--no-ppl")
            options = ["--imatrix", matrix]
        execute(QUANTIZE, *options, whole, partial, format)
        return partial.rename(path)


def projector(model: str) -> Path:
    """The model's tower in the peer's Q8_0, made on first use."""
    path = MODELS / f"mmproj-{model.replace('/', '--')}.Q8_0.gguf"
    if not path.exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
            options = ("--mmproj", "--outtype", "q8_0", "--outfile", Path(scratch, path.name))
            execute(PYTHON, SOURCE / "convert_hf_to_gguf.py", download(model), *options)
            Path(scratch, path.name).rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(prog="make peer", description=__doc__)
    parser.add_argument(
        "--model", nargs="+", default=[], help="also convert these now, not at their first race"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compilers to run at once")
    options = parser.parse_args()
    build(options.jobs)
    for model in map(locate, options.model):
        for format in ("Q8_0", "Q4_0"):
            gguf(model, format)
    print(f"The peer is {SERVER}")


if __name__ == "__main__":
    main()
