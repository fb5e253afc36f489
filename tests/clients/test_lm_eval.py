import json

import lm_eval
import lm_eval.tasks
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The right ending comes first.
QUESTIONS = [
    ("The capital of France is", ["Paris", "a small green frog", "Lima"]),
    ("Water is made of hydrogen and", ["oxygen", "wool", "several kinds of iron"]),
    ("The week ends with Saturday and", ["Sunday", "October", "日本語"]),
    ("She opened the door with her", ["key", "umbrella stand", "Tuesday"]),
]


def test_log_likelihoods_match_transformers(start_server, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"start": start, "ends": ends}) for start, ends in QUESTIONS))
    task = {
        "task": "endings",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "ends",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    url = start_server(MODEL, "--precision", "fp32")
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"model": MODEL, "base_url": f"{url}/completions", "batch_size": 5},
        tasks=[task],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
    )
    assert results["results"]["endings"]["acc,none"] == 1

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    errors = []
    for sample in results["samples"]["endings"]:
        for (start, end), (score, greedy) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            ids, known = torch.tensor(tokenizer.encode(start + end)), len(tokenizer.encode(start))
            with torch.no_grad():
                rows = reference(ids[None]).logits[0, known - 1 : -1].log_softmax(-1)
            errors.append(abs(score - rows.gather(1, ids[known:, None]).sum().item()) / len(rows))
            assert greedy == rows.argmax(-1).equal(ids[known:])
    print(f"largest difference a token: {max(errors):.1e}")
    assert len(errors) == 12
    assert max(errors) < 0.002
