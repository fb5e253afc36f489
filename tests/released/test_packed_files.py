"""Weights that a release packed open in this version, without being packed again."""

import json
import shutil

import pytest
from huggingface_hub import constants

from tests.released.packed_files import (
    DATA,
    SMALL,
    STORED_PRECISIONS,
    answer_of,
    keys_of,
    load,
    publish,
    sha256,
)

KEYS = json.loads((DATA / "keys.json").read_text())
ANSWERS = json.loads((DATA / "answers.json").read_text())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("CISM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture(params=STORED_PRECISIONS)
def precision(request):
    return request.param


@pytest.fixture
def stored(hub, tmp_path, precision):
    """The released file, where the release put it. The checkpoint is zeroed, so only the file can answer."""
    snapshot = publish("llama", hub, **SMALL)
    checkpoint = snapshot / "model.safetensors"
    data = checkpoint.read_bytes()
    header_end = 8 + int.from_bytes(data[:8], "little")
    checkpoint.write_bytes(data[:header_end].ljust(len(data), b"\0"))

    folder_digest = sha256(repr(str(snapshot)).encode())[:12]
    path = tmp_path / "cache" / f"tiny--llama-{folder_digest}-{precision}.weights"
    path.parent.mkdir()
    return shutil.copy(DATA / f"format-1-{precision}.weights", path)


def load_and_watch(precision):
    """The engine's answer, and the stages of work that loading it took."""
    stages = set()
    with load("llama", precision, lambda stage, done: stages.add(stage)) as engine:
        return answer_of(engine), stages


def test_a_file_of_format_1_opens_as_it_is(stored, precision):
    before = stored.stat()
    assert load_and_watch(precision) == (ANSWERS[precision], set())
    after = stored.stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert list(stored.parent.glob("*.weights")) == [stored]


def test_packing_again_would_be_noticed(stored, precision):
    stored.unlink()
    answer, stages = load_and_watch(precision)
    assert "packing" in stages
    assert answer["logits"] != ANSWERS[precision]["logits"]


@pytest.mark.parametrize("name", KEYS)
def test_every_family_looks_for_the_key_that_the_release_wrote(hub, name):
    publish(name, hub)
    assert keys_of(name) == KEYS[name]
