"""Converts tiny models with llama.cpp's converter. It runs under the peer's Python: SOURCE TYPE FOLDER..."""

import json
import sys
from pathlib import Path

source, kind, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

import gguf  # noqa: E402
from conversion import get_model_class  # noqa: E402
from conversion.base import TextModel  # noqa: E402

# It knows tokenizers by a hash of what they give, or by a file that the tiny ones lack.
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"

for folder in map(Path, folders):
    config = json.loads((folder / "config.json").read_text())
    model = get_model_class(config["architectures"][0])
    if config["model_type"] != "gemma4_text" and "bert" not in config["model_type"]:
        has_pieces = json.loads((folder / "tokenizer.json").read_text())["model"]["byte_fallback"]
        set_vocab = TextModel._set_vocab_llama_hf if has_pieces else TextModel._set_vocab_gpt2
        model = type(
            "Tiny", (model,), {"model_arch": model.model_arch, "set_vocab": set_vocab, "no_mtp": True}
        )
    try:
        model(
            folder,
            gguf.LlamaFileType[kind],
            folder.with_name(f"{folder.name}.gguf"),
            sentence_transformers_dense_modules=True,
        ).write()
    except Exception as error:  # noqa: BLE001 - only that model's test is to fail
        print(folder.name, repr(error), file=sys.stderr)
