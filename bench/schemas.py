"""Measures how many of a file's JSON schemas are accepted, and checks what a model then writes.

Each line of the file is a schema, or an object that holds one under "schema".
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]

from cism_core import Engine, GenerationError, JsonSchema, RequestError, SamplingParams

MESSAGES = [{"role": "user", "content": "Write a short example in JSON."}]


def judge(engine: Engine, schema: dict[str, Any], strict: bool, max_tokens: int) -> tuple[str, str]:
    """What came of one schema, and the reason if that is a fault."""
    structure = JsonSchema(schema, strict)
    params = SamplingParams(max_tokens=max_tokens, temperature=1, seed=0, structure=structure)
    try:
        request = engine.prepare_chat(MESSAGES, params)
    except RequestError as error:
        return "refused", str(error)
    if request.warnings:
        return "relaxed", ""
    try:
        [output] = engine.complete([request])
    except GenerationError as error:
        return "failed", str(error)
    if output.finish_reason != "stop":
        return "unfinished", ""
    validator = jsonschema.validators.validator_for(schema)(schema)
    fault = next(validator.iter_errors(json.loads(output.text)), None)
    return ("invalid", fault.message) if fault else ("valid", "")


def main() -> None:
    """Prints the faults and the counts, and fails if a finished document is not valid."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--strict", action="store_true")
    arguments = parser.parse_args()

    counts: Counter[str] = Counter()
    with Engine.from_pretrained(arguments.model) as engine, arguments.file.open(encoding="utf-8") as lines:
        for number, row in enumerate(map(json.loads, filter(str.strip, lines)), 1):
            outcome, reason = judge(engine, row.get("schema", row), arguments.strict, arguments.max_tokens)
            counts[outcome] += 1
            if reason:
                print(f"Schema {number}, {outcome}: {reason[:300]}")
    accepted = counts.total() - counts["refused"]
    print(f"Accepted {accepted} of {counts.total()} ({accepted / max(counts.total(), 1):.1%}).")
    print(
        ", ".join(
            f"{name}: {counts[name]}" for name in ("relaxed", "unfinished", "failed", "valid", "invalid")
        )
    )
    raise SystemExit(counts["invalid"] > 0)


if __name__ == "__main__":
    main()
