"""Writes the greedy tokens that transformers' Whisper gives for a first window, and their logprobs."""

import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, WhisperFeatureExtractor, WhisperForConditionalGeneration

from tests.reference.make import write
from tests.reference.speech import CASES, LARGER_CASES, samples
from tests.tiny import hearing


def transcribe(name, clip, language=None, translate=False, prompt=None):
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    extractor, config = WhisperFeatureExtractor.from_pretrained(name), model.generation_config
    features = extractor(
        samples(clip, extractor.chunk_length), sampling_rate=16_000, return_tensors="pt"
    ).input_features
    options = (
        {"language": language, "task": "translate" if translate else "transcribe"}
        if config.is_multilingual
        else {}
    )
    if prompt:
        options["prompt_ids"] = AutoTokenizer.from_pretrained(name).get_prompt_ids(
            prompt, return_tensors="pt"
        )
    config.max_length = model.config.max_target_positions
    with torch.no_grad():
        ids = model.generate(features, return_timestamps=True, force_unique_generate_call=True, **options)[0]
        first = int((ids > config.no_timestamps_token_id).int().argmax())
        logprobs = model(features, decoder_input_ids=ids[None, :-1]).logits[0].log_softmax(-1)
    scores = [round(float(logprobs[place - 1, ids[place]]), 5) for place in range(first, len(ids))]
    return {"tokens": ids[first:].tolist(), "logprobs": scores}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = hearing.build(Path(scratch))
        cases = CASES | LARGER_CASES
        write(
            "speech",
            {case: transcribe(name or tiny, clip, **more) for case, (name, clip, more) in cases.items()},
        )
