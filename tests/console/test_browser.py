"""The console in headless Chromium, against a real server that has a key. Run by `make test-console`."""

import json
import math
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from bench import servers
from cism_core import PRECISIONS, Engine
from tests import tiny

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
OFFLINE = ("background-networking", "component-update", "sync", "quic", "gpu")

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "Install Chromium, or name it with CHROMIUM=."
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in OFFLINE)]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    tiny.build("llama", folder / "tiny")
    return folder


@pytest.fixture(scope="module")
def url(smollm2, model_dir):
    with servers.cism(smollm2, "--model-dir", model_dir, "--local-files-only", CISM_API_KEY=KEY) as server:
        yield f"http://127.0.0.1:{server.port}"


@pytest.fixture
def errors():
    """What the browser logged. A test that causes an error on purpose takes it out."""
    logged = []
    yield logged
    assert logged == []


@pytest.fixture
def page(browser, url, errors):
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page = context.new_page()
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    page.goto(url)
    expect(page.locator("#banner")).to_contain_text("API key")
    page.get_by_label("API key").fill(KEY)
    page.get_by_label("API key").press("Enter")
    expect(page.locator("#banner")).to_be_hidden()
    expect(page.locator("#health")).to_have_text("Ready")
    yield page
    context.close()


def get(page, path):
    return page.request.get(
        page.url.partition("#")[0] + path, headers={"Authorization": f"Bearer {KEY}"}
    ).json()


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def say(page, text):
    page.get_by_label("Prompt", exact=True).fill(text)
    click(page, "Send")
    return page.locator(".reply").last


def test_a_chat_streams_with_scores_and_its_curl_line_repeats_it(page, smollm2):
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


def test_stop_ends_the_work_on_the_server(page, smollm2):
    page.get_by_text("Completion", exact=True).click()
    page.get_by_label("Max tokens").fill("8000")
    page.get_by_label("JSON schema").fill('{"type": "array", "items": {"const": 1}, "minItems": 3000}')
    before = get(page, "v1/stats")["models"][smollm2]["completion_tokens"]
    reply = say(page, "A list of ones:")
    expect(reply.locator(".answer")).to_contain_text("1")
    click(page, "Stop")
    expect(reply.locator("footer")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    while (stats := get(page, "v1/stats")["models"][smollm2])["running"]:
        page.wait_for_timeout(50)
    assert stats["completion_tokens"] - before < 6000


def test_output_and_errors_are_shown_as_text(page, errors):
    page.get_by_label("JSON schema").fill(json.dumps({"const": MARKUP}))
    expect(say(page, MARKUP).locator(".answer")).to_have_text(f'"{MARKUP}"')
    page.get_by_label("JSON schema").fill(json.dumps({"type": MARKUP}))
    expect(say(page, "Again").get_by_role("alert")).to_contain_text(MARKUP)
    assert "400" in errors.pop()
    assert page.locator("#transcript img, #transcript b").count() == 0


def test_a_model_is_loaded_tuned_measured_put_back_and_unloaded(page, model_dir):
    click(page, "Models", "link")
    page.get_by_label("Hugging Face id").fill("absent")
    click(page, "Load")
    expect(page.locator("#loads")).to_contain_text("Loading absent failed")
    page.get_by_label("Hugging Face id").fill("tiny")
    page.get_by_label("Precision").select_option("hybrid-int4")
    click(page, "Load")
    card = page.get_by_role("region", name="tiny")
    for name in ("Lock pages", "Keep warm"):
        card.get_by_role("button", name=name).click()
        expect(card.get_by_role("button", name=name)).to_have_attribute("aria-pressed", "true")
    before = get(page, "v1/models/tiny")

    page.get_by_label("Model", exact=True).select_option("tiny")
    click(page, "Measure", "link")
    text = "The lake lies below the hills."
    page.get_by_label("Text to score").fill(text)
    click(page, "Run shootout")
    expect(page.locator("#shootout")).to_contain_text("tiny is back at hybrid-int4")
    assert get(page, "v1/models/tiny") | {"created": 0} == before | {"created": 0}
    engines = [Engine.from_pretrained(model_dir / "tiny", precision) for precision in PRECISIONS]
    values = [float(cell.get_attribute("value")) for cell in page.locator("#shootout data").all()]
    assert values[4:8] == [engine.info.weight_mb for engine in engines]
    assert [math.log(value) for value in values[8:]] == pytest.approx(
        [engine.nll(text) for engine in engines]
    )

    click(page, "Score")
    expect(page.locator("#perplexity dd").nth(1)).to_have_text(f"{engines[2].nll(text):.3g}")
    click(page, "Probe")
    expect(page.locator("#residency")).to_contain_text("Decoding is limited")
    click(page, "Run benchmark")
    expect(page.locator("#bench")).to_contain_text("Decoding by spec_k")
    expect(page.locator("#live polyline")).to_have_count(3)

    click(page, "Models", "link")
    card.get_by_role("button", name="Unload").click()
    expect(card).to_have_count(0)


def test_every_page_fits_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 360, "height": 740})
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        for name in ("Models", "Measure", "Playground"):
            click(page, name, "link")
            expect(page.locator(f"#{name.lower()}")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert len(backgrounds) == 2
