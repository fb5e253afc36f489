"""Writes what transformers makes of texts with classifiers and MPNet. It imports nothing of CISM's."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.reference.make import write
from tests.reference.pooling import (
    CLASSIFIED,
    MPNET,
    SENTIMENT,
    TINY_CLASSIFIERS,
    TINY_TEXTS,
    build_classifier,
)


def rounded(values):
    return values.double().round(decimals=5).tolist()


def probabilities(source, texts):
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(source),
        AutoTokenizer.from_pretrained(source),
    )
    logits = torch.cat([model(torch.tensor([tokenizer.encode(text)])).logits for text in texts])
    return rounded(logits.sigmoid() if model.config.problem_type else logits.softmax(-1))


def embeddings(source):
    """As the model's sentence-transformers modules say: the mean, at unit length."""
    model, tokenizer = AutoModel.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    means = [
        model(torch.tensor([tokenizer.encode(text)])).last_hidden_state.mean(1) for text in CLASSIFIED[-3:]
    ]
    return rounded(torch.nn.functional.normalize(torch.cat(means)))


@torch.no_grad()
def main():
    values = {SENTIMENT: probabilities(SENTIMENT, CLASSIFIED), MPNET: embeddings(MPNET)}
    with tempfile.TemporaryDirectory() as root:
        for name in TINY_CLASSIFIERS:
            values[name] = probabilities(build_classifier(name, Path(root, name)), TINY_TEXTS[:3])
    write("classifiers", values)


if __name__ == "__main__":
    main()
