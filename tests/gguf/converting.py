"""Tiny models as llama.cpp converts them. Run this module to write the files that `make test` reads."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import peer
from tests import tiny
from tests.sources.test_gguf import FILES, SMALL


def name_class(folder, name):
    config = json.loads((folder / "config.json").read_text())
    tiny.write_json(folder / "config.json", config | {"architectures": [name]})
    return folder


def convert(folders, kind="ALL_F32"):
    """Writes a GGUF file beside each folder."""
    if not peer.QUANTIZE.exists():
        peer.build(os.cpu_count())
    script = Path(__file__).with_name("convert_tiny.py")
    subprocess.run([peer.PYTHON, "-P", script, peer.SOURCE, kind, *folders], check=True, stdout=sys.stderr)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        built = [
            name_class(tiny.build(name, Path(scratch, name), **SMALL), "LlamaForCausalLM")
            for name in ("llama2", "llama3")
        ]
        convert(built, "MOSTLY_Q8_0")
        for folder in built:
            shutil.move(f"{folder}.gguf", FILES)
