"""Classifiers with several labels, and the encoders that came with them, against transformers."""

import numpy as np
import pytest

from cism_core import Engine, SettingError, UnsupportedError, open_checkpoint, prepare_folder
from tests import reference
from tests.reference.pooling import (
    CLASSIFIED,
    MPNET,
    SENTIMENT,
    TINY_CLASSIFIERS,
    TINY_TEXTS,
    build_classifier,
)


@pytest.mark.parametrize("name", TINY_CLASSIFIERS)
def test_probabilities_are_those_of_transformers_and_outlast_preparing(name, tmp_path):
    prepare_folder(open_checkpoint(build_classifier(name, tmp_path / "model")), tmp_path / "prepared", "fp32")
    for folder in ("model", "prepared"):
        with Engine.from_pretrained(tmp_path / folder, "fp32") as engine:
            assert engine.info.labels == tuple(TINY_CLASSIFIERS[name]["id2label"].values())
            found = engine.classify(TINY_TEXTS[:3])
            assert np.abs(found - reference.load("classifiers")[name]).max() < 1e-4
            assert np.array_equal(engine.classify(TINY_TEXTS[1:2])[0], found[1])
            with pytest.raises(UnsupportedError, match="classification"):
                engine.embed(["a"])


def test_the_sentiment_model_is_close_at_the_default_precision():
    with Engine.from_pretrained(SENTIMENT) as engine:
        error = np.abs(engine.classify(CLASSIFIED) - reference.load("classifiers")[SENTIMENT]).max()
        print(error)
        assert engine.info.labels == ("NEGATIVE", "POSITIVE") and error < 0.02


def test_mpnet_is_close_at_the_default_precision():
    with Engine.from_pretrained(MPNET) as engine:
        cosine = (engine.embed(CLASSIFIED[-3:]) * reference.load("classifiers")[MPNET]).sum(axis=1).min()
        print(cosine)
        assert cosine > 0.999
    with pytest.raises(SettingError, match="fp16"):
        Engine.from_pretrained(MPNET, kv_precision="int8")
