"""SmolVLM and Docling, on their published weights."""

import json
import re

import pytest

from bench import pages
from cism_core import Engine, JsonSchema, SamplingParams
from tests.media.seeing_checks import check_against_transformers
from tests.tiny.seeing import REAL_CHATS, REAL_MODELS, asking


@pytest.mark.parametrize("name", REAL_MODELS)
def test_tokens_and_logprobs_are_those_of_transformers(name):
    with Engine.from_pretrained(REAL_MODELS[name], "fp32") as engine:
        print(
            [check_against_transformers(engine, name, chat, it(), 0.005) for chat, it in REAL_CHATS.items()]
        )


def test_docling_reads_a_page_as_well_as_at_fp32():
    rates = {}
    for precision in (None, "fp32"):
        with Engine.from_pretrained(REAL_MODELS["docling"], precision) as engine:
            chat = [asking(pages.page(), "Convert this page to docling.")]
            (output,) = engine.complete([engine.prepare_chat(chat, SamplingParams(max_tokens=600))])
        assert (
            output.text.startswith("<doctag>") and "<otsl>" in output.text and output.finish_reason == "stop"
        )
        rates[precision] = pages.error_rate(
            pages.PAGE_TEXT, " ".join(re.sub("<[^>]*>", " ", output.text).split())
        )
    print(rates)
    assert rates[None] <= min(rates["fp32"] + 1, 3)


def test_smolvlm_fills_a_schema_from_a_receipt():
    fields = {"shop": {"type": "string", "maxLength": 30}, "total": {"type": "number"}}
    schema = JsonSchema(
        {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    )
    chat = [asking(pages.receipt(), "Give the name of the shop and the total of this receipt as JSON.")]
    with Engine.from_pretrained(REAL_MODELS["smolvlm-256m"]) as engine:
        (output,) = engine.complete(
            [engine.prepare_chat(chat, SamplingParams(max_tokens=60, structure=schema))]
        )
    found = json.loads(output.text)
    assert (found["shop"].upper(), found["total"]) == ("CORNER CAFE", 11.75)
