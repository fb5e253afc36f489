import pytest

from cism_core import Engine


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
def engine(load):
    return load()


@pytest.fixture(scope="module")
def real_engine(smollm2):
    with Engine.from_pretrained(smollm2) as engine:
        yield engine
