"""The playground."""

import json
import os
import subprocess

import pytest
from playwright.sync_api import expect

from bench import servers
from cism_core import Engine
from tests.console.driving import KEY, click, get, say

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def real_server(smollm2):
    with servers.cism(smollm2, "--local-files-only", CISM_API_KEY=KEY) as server:
        yield server


def test_a_chat_streams_with_scores_and_its_curl_line_repeats_it(visit, real_server, smollm2):
    page = visit(real_server)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("12")
    question = "What's the capital of France?"
    reply = say(page, question)
    expect(reply.locator("footer")).to_contain_text("tokens in")
    engine = Engine.from_pretrained(smollm2)
    prompt = engine.format_chat([{"role": "user", "content": question}])
    expected = engine.generate(prompt, 12)
    assert "".join(reply.locator(".token").all_text_contents()) == expected.text and "Paris" in expected.text
    expect(page.locator("#token-count")).to_have_text(str(expected.completion_tokens))
    assert float(page.inner_text("#rate").replace(",", "")) > 0 and page.inner_text("#first-token").endswith(
        "ms"
    )
    expect(page.locator("#context")).to_contain_text("of 8,192 tokens")

    reply.locator(".token").first.hover()
    expect(page.get_by_role("tooltip").locator("data")).to_have_count(5)

    click(page, "Copy as curl")
    expect(page.get_by_role("dialog")).to_contain_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    events = subprocess.check_output(command, shell=True, env=os.environ | {"CISM_API_KEY": KEY}, text=True)
    chunks = [json.loads(line[6:]) for line in events.splitlines() if line.startswith("data: {")]
    texts = [choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]]
    assert "".join(texts) == expected.text


def test_stop_ends_the_work_on_the_server(visit, real_server, smollm2):
    page = visit(real_server)
    page.get_by_text("Completion", exact=True).click()
    page.get_by_label("Max tokens").fill("8000")
    page.get_by_label("JSON schema").fill('{"type": "array", "items": {"const": 1}, "minItems": 3000}')
    before = get(page, "v1/stats")["models"][smollm2]["completion_tokens"]
    reply = say(page, "A list of ones:")
    expect(reply.locator(".answer")).to_contain_text("1")
    click(page, "Stop")
    expect(reply.locator("footer")).to_have_text(f"{smollm2} · int8 · stopped")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    while (stats := get(page, "v1/stats")["models"][smollm2])["running"]:
        page.wait_for_timeout(50)
    assert stats["completion_tokens"] - before < 6000


def test_output_and_errors_are_shown_as_text(page, errors):
    def force_markup(route):  # a schema would let the model spell it with escapes
        body = route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=body)

    page.route("**/v1/chat/completions", force_markup, times=1)
    expect(say(page, MARKUP).locator(".answer")).to_have_text(MARKUP)
    broken = {"name": "broken", "schema": {"$ref": MARKUP}, "strict": True}
    page.get_by_label("JSON schema").fill(json.dumps(broken))
    expect(say(page, "Again").get_by_role("alert")).to_contain_text(MARKUP)
    assert "400" in errors.pop()
    assert page.locator("#transcript img, #transcript b").count() == 0


def test_a_schema_is_enforced_whichever_wrapper_it_is_pasted_in(page):
    # A schema may itself have properties that are called as the wrappers' are.
    schema = {"properties": {"name": {"const": 1}, "schema": {"const": 2}}, "required": ["name", "schema"]}
    schema |= {"type": "object", "additionalProperties": False}
    named = {"name": "pair", "schema": schema, "strict": True}
    function = {"name": "pair", "description": "Two numbers", "parameters": schema}
    response_format, tool = (
        {"type": "json_schema", "json_schema": named},
        {"type": "function", "function": function},
    )
    flat = [{"type": "json_schema", **named}, {"type": "function", **function}]
    page.get_by_text("Completion", exact=True).click()
    page.get_by_label("Temperature").fill("0")
    for pasted in (schema, named, response_format, {"response_format": response_format}, tool, [tool], *flat):
        page.get_by_label("JSON schema").fill(json.dumps(pasted))
        reply = say(page, "A pair:")
        expect(reply.locator("footer")).to_contain_text("tokens in")
        assert json.loads(reply.locator(".answer").text_content()) == {"name": 1, "schema": 2}, pasted
    page.get_by_label("JSON schema").fill(json.dumps([tool, tool]))
    expect(say(page, "A pair:").get_by_role("alert")).to_contain_text("Paste one schema, or one tool")


def test_a_replys_warnings_are_shown_as_text(page):
    def add_warning(route):
        last = json.dumps({"choices": [], "cism_warnings": [MARKUP]})
        route.fulfill(body=route.fetch().text().replace("data: [DONE]", f"data: {last}\n\ndata: [DONE]"))

    page.route("**/v1/chat/completions", add_warning)
    expect(say(page, "Hello").get_by_role("listitem")).to_have_text([MARKUP])


def test_neither_a_double_click_nor_a_change_of_mode_loses_anything(page):
    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route))
    page.get_by_label("JSON schema").fill('{"const": "whole"}')
    page.get_by_label("Prompt", exact=True).fill("First")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    expect(page.get_by_role("button", name="Stop")).to_be_visible()

    page.get_by_text("Completion", exact=True).click()
    expect(say(page, "Apart").locator("footer")).to_contain_text("first · int8 · ")
    held.pop().continue_()
    page.get_by_text("Chat", exact=True).click()
    expect(page.locator(".reply footer")).to_contain_text("tokens in")
    expect(page.locator(".turn.user, .answer")).to_have_text(["First", '"whole"'])
    with page.expect_request("**/v1/chat/completions") as sent:
        say(page, "Second")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [
        "First",
        '"whole"',
        "Second",
    ]
    click(page, "Clear")
    page.get_by_text("Completion", exact=True).click()
    expect(page.locator(".given, .answer")).to_have_text(["Apart", '"whole"'])
    page.unroute_all(behavior="ignoreErrors")
