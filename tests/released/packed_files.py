"""Tiny models laid out as Hugging Face's cache, where a packed file's key depends on no path or date.

To write `packed/`: `PYTHONPATH=RELEASE:. python -P -m tests.released.packed_files`, with a built RELEASE.
"""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

from huggingface_hub import constants

from cism_core import Engine, open_checkpoint
from tests import tiny

DATA = Path(__file__).parent / "packed"
PACKED_PRECISIONS = ("int8", "hybrid-int4", "hybrid-fp4")
STORED_PRECISIONS = ("int8", "hybrid-int4")
SMALL = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2, "tie_word_embeddings": True}
COMMIT = "0" * 40


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def publish(name, hub, **config_changes):
    """Puts a tiny model into the cache at `hub`, as `tiny/NAME`, and gives its snapshot's folder."""
    repository = hub / f"models--tiny--{name}"
    snapshot = tiny.build(name, repository / "snapshots" / COMMIT, **config_changes)
    (repository / "blobs").mkdir()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    for path in list(snapshot.iterdir()):
        path.symlink_to(path.rename(repository / "blobs" / sha256(path.name.encode())))
    return snapshot


def load(name, precision, progress=None):
    return Engine.from_pretrained(
        f"tiny/{name}", precision, threads=1, local_files_only=True, kv_cache_mb=1, progress=progress
    )


def keys_of(name):
    """The checkpoint's identity, and the key in the header of each file that it packs to."""
    keys = {"identity": open_checkpoint(f"tiny/{name}", local_files_only=True).identity}
    for precision in PACKED_PRECISIONS:
        with load(name, precision) as engine, engine.model.cache_path.open("rb") as file:
            keys[precision] = json.loads(file.readline())["key"]
    return keys


def answer_of(engine):
    return {"fingerprint": engine.model.fingerprint, "logits": sha256(engine.logits("hello world").tobytes())}


def record(scratch):
    os.environ["CISM_CACHE_DIR"] = str(scratch / "cache")
    constants.HF_HUB_CACHE = str(scratch / "all")
    for name in tiny.RELEASED_MODELS:
        publish(name, scratch / "all")
    tiny.write_json(DATA / "keys.json", {name: keys_of(name) for name in tiny.RELEASED_MODELS})

    constants.HF_HUB_CACHE = str(scratch / "small")
    publish("llama", scratch / "small", **SMALL)
    answers = {}
    for precision in STORED_PRECISIONS:
        with load("llama", precision) as engine:
            shutil.copy(engine.model.cache_path, DATA / f"format-1-{precision}.weights")
            answers[precision] = answer_of(engine)
    tiny.write_json(DATA / "answers.json", answers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
