"""Inputs, and what transformers makes of them. `python -m tests.reference.make` writes the JSON files."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent
REAL_MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-4.0-350m",
    "gpt2": "openai-community/gpt2",
}
PUBLISHED_MODELS = {  # too large for `make test`
    "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
}
TINY_TOKENIZERS = ("llama", "llama2", "llama3", "qwen3")  # between them, every tokenizer and template

TEXTS = [
    "Roses are red,  violets\tare blue.\n\n",
    " a leading space, and it's 1234567 or 3.14",
    "café e\u0301 日本語 🙂👩‍👩‍👧 \u2028\x85\x00",
    "def f(x):\r\n        return {'a': [x]}  # DON'T",
    "markers in raw text: <|im_end|> <|end_of_text|><|endoftext|></s> <tool_call>a",
]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Température à <city> & 天気",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_ASK = {"role": "user", "content": "What is the weather in Zürich?"}
_CALL = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Zürich"}}}
CHATS = {
    "question": {"messages": [_ASK]},
    "turns": {
        "messages": [
            {"role": "user", "content": "  Is 1 < 2, and [x] <b>bold</b>?\n"},
            {"role": "assistant", "content": "Yes 🙂"},
            {"role": "user", "content": "日本語で 2024"},
        ]
    },
    "system": {"messages": [{"role": "system", "content": "Be brief."}, _ASK]},
    "tools": {"messages": [_ASK], "tools": [WEATHER]},
    "tool result": {
        "messages": [
            _ASK,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": '{"celsius": 21}'},
        ],
        "tools": [WEATHER],
    },
}

GREEDY_PROMPT = "The history of the bicycle begins"
GREEDY_TOKENS = 32


def tiny_tokens():
    """Long enough to pass every sliding window, and position 1,000."""
    return [(n * n * 31 + n * 7 + 3) % 499 for n in range(1100)]


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
