"""An embedder on ONNX Runtime, run as a script in an environment of its own.

Its arguments are a model, a tokenizer and a thread count. For each line of JSON with batches of texts, it
prints the seconds that they took, their tokens and their vectors.
"""

import json
import sys
import time
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-not-found]
from tokenizers import Tokenizer


def embed(session: Any, tokenizer: Any, texts: list[str]) -> tuple[int, Any]:
    """The count of tokens without padding, and each text's mean hidden state at length 1."""
    encodings = tokenizer.encode_batch_fast(texts)
    ids = np.array([encoding.ids for encoding in encodings], np.int64)
    mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    sums = np.einsum("btw,bt->bw", session.run(None, inputs)[0], mask.astype(np.float32))
    return int(mask.sum()), sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    model, vocabulary, threads = sys.argv[1:]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options)
    tokenizer: Any = Tokenizer.from_file(vocabulary)
    tokenizer.no_truncation()
    tokenizer.enable_padding()  # to a batch's longest text, where the file asks for a fixed length
    for line in sys.stdin:
        batches, start = json.loads(line), time.perf_counter()
        counts, vectors = zip(*(embed(session, tokenizer, batch) for batch in batches), strict=True)
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, sum(counts), np.concatenate(vectors).tolist()]), flush=True)


if __name__ == "__main__":
    main()
