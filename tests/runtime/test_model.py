import pytest

from cism_core.api.errors import ModelError, SettingError
from cism_core.host import machine
from tests.native.steps import load


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "int3"}, "choose from fp32, int8, hybrid-int4, hybrid-fp4"),
        ({"precision": "fp32", "act_precision": "int8"}, "take act_precision fp32"),
        ({"act_precision": "fp16"}, "int8 or fp32"),
        ({"kernel": "mmx"}, "choose from auto, .*portable"),
        ({"threads": 0}, "from 1 to 256"),
        ({"threads": 257}, "from 1 to 256"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tiny_llama, settings, message):
    with pytest.raises(SettingError, match=message):
        load(tiny_llama, **settings)


@pytest.mark.parametrize(("megabytes", "advice"), [(400, "try --precision int8"), (100, "a smaller model")])
def test_a_model_too_large_for_memory_is_refused_with_advice(smollm2, monkeypatch, megabytes, advice):
    monkeypatch.setattr(machine, "available_memory", lambda: megabytes << 20)
    with pytest.raises(ModelError, match=f"needs 686 MB at fp32, and only {megabytes} MB .*{advice}"):
        load(smollm2, precision="fp32")


def test_a_closed_model_says_so(tiny_llama):
    model = load(tiny_llama)
    model.close()
    with pytest.raises(ModelError, match="closed"):
        model.run([])
