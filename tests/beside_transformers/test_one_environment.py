"""Run by `make test-transformers`, in an environment that has torch and transformers beside CISM."""

import json
import os
import subprocess
import sys

import pytest
import tokenizers

BOTH_GENERATE = """
import {first}, {second}
import json, sys
import cism_core, torch, transformers

engine = cism_core.Engine.from_pretrained(sys.argv[1], precision="fp32", threads=2)
ids = engine.encode("roses are red")
before = engine.generate(ids, 8, ignore_eos=True).token_ids
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
theirs = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8, eos_token_id=None)
after = engine.generate(ids, 8, ignore_eos=True).token_ids
print(json.dumps([before, theirs[0, len(ids):].tolist(), after]))
"""


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "CISM_TORCH_PYTHON"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=600).stdout


def test_this_is_the_older_line_of_tokenizers():
    assert tokenizers.__version__.startswith("0.2")


@pytest.mark.parametrize(("first", "second"), [("torch, transformers", "cism_core"), ("cism_core", "torch")])
def test_both_generate_the_same_tokens_in_one_process(tiny_llama, first, second):
    before, theirs, after = json.loads(
        python("-c", BOTH_GENERATE.format(first=first, second=second), tiny_llama)
    )
    assert len(theirs) == 8
    assert before == theirs == after


def test_the_benchmark_times_torch_in_this_python(tiny_llama):
    options = "--include-torch", "--max-tokens", 8, "--threads", 1, "--json"
    result = json.loads(python("-m", "cism_server", "bench", tiny_llama, *options))
    (trial,) = [trial for trial in result["trials"] if trial["setting"] == "torch fp32, eager"]
    assert trial["decode_tokens_per_second"] > 0
