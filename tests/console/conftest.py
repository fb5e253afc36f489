"""The console in headless Chromium, against a real server that has a key. Run by `make test-console`."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from bench import servers
from bench.voices import encoded
from tests import tiny
from tests.console.driving import KEY, enter_key
from tests.reference.speech import samples
from tests.tiny import pooling

OFFLINE = ("background-networking", "component-update", "sync", "quic", "gpu")


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert chromium, "Install Chromium, or name it with CHROMIUM=."
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{feature}" for feature in OFFLINE)]
        (heard := tmp_path_factory.mktemp("microphone") / "heard.wav").write_bytes(encoded(samples("en")))
        flags += ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={heard}"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    for name in ("first", "tiny"):
        tiny.build("llama", folder / name)
    for name in ("bert", "bert-bare", "bert-reranker"):
        pooling.build(name, folder / name)
    return folder


@pytest.fixture
def gates(tmp_path):
    """While `gates / precision` exists, the server's loads at that precision wait."""
    return tmp_path


@pytest.fixture
def start_server(model_dir, gates):
    """Starts a server of the model `first`, which can load the others. Each has the same port."""
    port = servers.free_port()
    flags = servers.flags(port=port, served_name="first", model_dir=model_dir, threads=1)
    command = [sys.executable, "-m", "tests.console.gated_server", "serve", model_dir / "first"]
    command += [*flags, "--local-files-only"]
    with ExitStack() as stack:
        yield lambda: stack.enter_context(
            servers.launch(command, port, "/ready", CISM_API_KEY=KEY, GATES=str(gates))
        )


@pytest.fixture
def server(start_server):
    return start_server()


@pytest.fixture
def errors():
    """What the browser logged. A test that causes an error on purpose takes it out."""
    logged = []
    yield logged
    assert logged == []


@pytest.fixture
def visit(browser, errors):
    """Opens a server's console in a new tab, and enters the key."""

    def open_page(server, width=1280, height=720):
        url = f"http://127.0.0.1:{server.port}"
        viewport = {"width": width, "height": height}
        context = browser.new_context(viewport=viewport, permissions=["clipboard-read", "clipboard-write"])
        page = stack.enter_context(context).new_page()
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", errors.append)
        page.on(
            "request", lambda request: request.url.startswith((url, "data:")) or errors.append(request.url)
        )
        page.goto(url)
        expect(page.locator("#banner")).to_contain_text("API key")
        enter_key(page, KEY)
        expect(page.locator("#banner")).to_be_hidden()
        expect(page.locator("#health")).to_have_text("Ready")
        return page

    with ExitStack() as stack:
        yield open_page


@pytest.fixture(params=[(1280, 720), (360, 640)], ids=["desktop", "phone"])
def page(request, server, visit):
    return visit(server, *request.param)
