"""Writes pooling.json. Needs torch and sentence-transformers, and imports nothing of CISM's."""

import json
import tempfile
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.reference import FOLDER
from tests.reference.pooling import PASSAGES, QUERY, REAL_EMBEDDER, REAL_RERANKER, TINY_QUERY, TINY_TEXTS
from tests.tiny import pooling


def rounded(values):
    return torch.as_tensor(values).double().round(decimals=6).tolist()


def embeddings(source, texts, input_types=()):
    model = SentenceTransformer(str(source), device="cpu")
    calls = {"plain": model.encode, "query": model.encode_query, "document": model.encode_document}
    return {
        name: rounded(calls[name](texts if name == "plain" else texts[:2], batch_size=1))
        for name in ("plain", *input_types)
    }


def scores(source, query, documents):
    model = CrossEncoder(str(source), device="cpu", max_length=512 if source == REAL_RERANKER else 700)
    pairs = [(query, document) for document in documents]
    return rounded(model.predict(pairs, batch_size=1, activation_fn=torch.nn.Sigmoid()))


def yes_or_no(folder, query, documents):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    answers = [tokenizer.encode(word)[0] for word in ("yes", "no")]
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    instruction = "Given a web search query, retrieve relevant passages that answer the query"
    values = []
    for document in documents:
        text = (
            f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"
            f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        logits = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
        values.append(logits[answers].softmax(0)[0].item())
    return rounded(values)


def main():
    values = {
        REAL_EMBEDDER: embeddings(REAL_EMBEDDER, PASSAGES),
        REAL_RERANKER: scores(REAL_RERANKER, QUERY, PASSAGES),
    }
    with tempfile.TemporaryDirectory() as root:
        for name in pooling.MODELS:
            folder = pooling.build(name, Path(root, name))
            if name in pooling.EMBEDDERS:
                values[name] = embeddings(folder, TINY_TEXTS, ("query", "document"))
            else:
                texts = TINY_TEXTS[:4]
                values[name] = (yes_or_no if name == "qwen3-reranker" else scores)(folder, TINY_QUERY, texts)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in values.items())
    (FOLDER / "pooling.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with torch.no_grad():
        main()
