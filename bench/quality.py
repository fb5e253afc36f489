"""Prints each precision's mean KL divergence from the unquantised model."""

import argparse
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from bench import peer
from bench.table import table
from cism_core import CismError, Engine

WINDOWS, WINDOW = 8, 512

# The language reference as CPython 3.11.7 ships it. Even patch releases reword it, hence the digest.
TEXT_PROGRAM = (
    "import sys; from pydoc_data.topics import topics;"
    r"sys.stdout.buffer.write('\n'.join(topics[key] for key in sorted(topics))[:24000].encode())"
)
TEXT_DIGEST = "d23e44deeaa3ec6f110c17378b5111864f16dd5af5c49b1d26c64c3ec83b2d74"


class Row(msgspec.Struct):
    model: str
    precision: str
    kl_divergence: float
    same_top_token: float  # the share of positions
    body_bits: float | None = None  # bits a weight, outside the embedding and the head
    weight_mb: float | None = None


def measuring_text(pythons: list[str]) -> str:
    """The standard text, from the first of these interpreters that ships it."""
    for python in filter(shutil.which, pythons):
        text = subprocess.run([python, "-c", TEXT_PROGRAM], capture_output=True).stdout
        if hashlib.sha256(text).hexdigest() == TEXT_DIGEST:
            return text.decode()
    sys.exit(
        "The measuring text is CPython 3.11.7's pydoc_data.topics, and this Python's differs. "
        "Put that version on PATH as python3.11, or measure on a text of your own with TEXT=file."
    )


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def kl_divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    """The mean over rows of KL(reference || logits), in nats."""
    p, q = log_softmax(reference), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def second_half(engine: Engine, window: list[int]) -> NDArray[np.float32]:
    return engine.logits(window, all_positions=True)[WINDOW // 2 :].copy()


def measure(model: str, precisions: list[str], act_precision: str | None, text: str) -> list[Row]:
    engine = Engine.from_pretrained(model, precision="fp32")
    tokens = engine.encode(text)
    if len(tokens) < WINDOWS * WINDOW:
        sys.exit(f"The text has {len(tokens)} tokens, and {WINDOWS * WINDOW} are needed.")
    windows = [tokens[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]
    references = [second_half(engine, window) for window in windows]
    rows = []
    for precision in precisions:
        engine.close()
        engine = Engine.from_pretrained(model, precision=precision, act_precision=act_precision)
        divergences, agreements = [], []
        for window, reference in zip(windows, references, strict=True):
            logits = second_half(engine, window)
            divergences.append(kl_divergence(reference, logits))
            agreements.append(np.mean(reference.argmax(axis=-1) == logits.argmax(axis=-1)))
        kl, agreement = float(np.mean(divergences)), float(np.mean(agreements))
        rows.append(Row(model, precision, kl, agreement, engine.model.body_bits, engine.info.weight_mb))
    engine.close()
    return rows


def measure_peer(model: str, formats: list[str], text: str) -> list[Row]:
    """The same figure by llama-perplexity, which scores the same halves of the same windows."""
    with tempfile.TemporaryDirectory() as folder:
        text_file, reference = Path(folder, "text"), Path(folder, "reference")
        text_file.write_text(text, encoding="utf-8")

        def score(format: str, *options: str) -> str:
            files = ("-m", peer.gguf(model, format), "-f", text_file, "--kl-divergence-base", reference)
            words = (peer.PERPLEXITY, *files, "--no-escape", "-c", WINDOW, "--chunks", WINDOWS, *options)
            return subprocess.check_output(list(map(str, words)), text=True, stderr=subprocess.DEVNULL)

        score("F32")
        rows = []
        for format in formats:
            report = score(format, "--kl-divergence")
            (kl,) = re.findall(r"Mean\s+KLD:\s+([\d.]+)", report)
            (percent,) = re.findall(r"Same top p:\s+([\d.]+)", report)
            megabytes = peer.gguf(model, format).stat().st_size / 2**20
            rows.append(Row(model, f"llama.cpp {format}", float(kl), float(percent) / 100, None, megabytes))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="make quality", description=__doc__)
    models = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
    parser.add_argument("--model", nargs="+", default=models)
    parser.add_argument("--precision", nargs="+", default=["int8", "hybrid-int4", "hybrid-fp4"])
    parser.add_argument("--act-precision")
    parser.add_argument(
        "--formats", nargs="+", default=[], help="llama.cpp formats to measure too: Q8_0 Q4_0"
    )
    parser.add_argument("--text", type=Path, help="measure on this file, not on the standard text")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    text = options.text.read_text("utf-8") if options.text else measuring_text([sys.executable, "python3.11"])
    rows = []
    for model in options.model:
        try:
            rows += measure(model, options.precision, options.act_precision, text)
        except CismError as error:
            sys.exit(str(error))
        if options.formats:
            rows += measure_peer(model, options.formats, text)
    if options.json:
        print(msgspec.json.format(msgspec.json.encode(rows).decode()))
    else:
        header = ["model", "precision", "KL", "same top token", "bits a body weight", "weights MB"]
        print(table(header, [msgspec.structs.astuple(row) for row in rows]))


if __name__ == "__main__":
    main()
