"""The models that tests share. Tiny ones are built on first use; real ones are downloaded once."""

import functools
import json
from pathlib import Path

import pytest

from cism_core import Engine
from tests import tiny
from tests.tiny import pooling, seeing


@pytest.fixture(scope="session", autouse=True)
def packed_cache(tmp_path_factory):
    """Keeps models out of the user's store, in child processes too."""
    folder = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CISM_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model(name)` is the shared folder of a tiny model. To edit one, `build` another."""
    root = tmp_path_factory.mktemp("models")
    builders = dict.fromkeys(tiny.TINY_MODELS, tiny.build) | dict.fromkeys(pooling.MODELS, pooling.build)
    builders |= dict.fromkeys(seeing.MODELS, seeing.build)
    return functools.cache(lambda name: builders[name](name, root / f"tiny-{name}"))


@pytest.fixture(scope="session")
def tiny_llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="session")
def smollm2():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def granite():
    return "ibm-granite/granite-4.0-350m"


@pytest.fixture
def load(tiny_model):
    """`load(name, **options)` is a new engine on a tiny model."""
    engines = []

    def load(name="llama", **options):
        engines.append(Engine.from_pretrained(tiny_model(name), threads=1, **options))
        return engines[-1]

    yield load
    for engine in engines:
        assert engine.stats().blocks_used == 0
        engine.close()


@pytest.fixture
def load_as_released(load):
    """An engine that looks for saved prompts under the fingerprint that the release gave its model.

    The release saved them with fp32 weights and fp16 keys and values, whose bits have not changed since.
    """

    def load_as_released(name, folder):
        engine = load(name, precision="fp32", kv_precision="fp16")
        engine.model.fingerprint = json.loads(
            Path(__file__).with_name("cache").joinpath("fingerprints.json").read_text()
        )[name]
        engine.configure(prompt_cache_dir=folder and str(folder))
        return engine

    return load_as_released


@pytest.fixture
def engine(load):
    return load()


@pytest.fixture(scope="module")
def real_engine(smollm2):
    with Engine.from_pretrained(smollm2) as engine:
        yield engine
