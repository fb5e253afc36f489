"""The console of a server that loads on demand."""

import pytest
from playwright.sync_api import expect

from bench import servers
from tests.console.driving import KEY, click, get, say


@pytest.fixture
def library(model_dir, tmp_path):
    flags = servers.flags(model_dir=model_dir, threads=1)
    with servers.cism("--on-demand", *flags, CISM_API_KEY=KEY, CISM_CACHE_DIR=str(tmp_path)) as server:
        yield server


def test_a_model_of_the_library_loads_when_it_is_used_or_is_loaded_to_stay(library, visit):
    page = visit(library)
    page.get_by_label("Model", exact=True).select_option("tiny")
    assert get(page, "v1/stats")["models"] == {}
    say(page, "Hello")
    click(page, "Models", "link")
    expect(page.get_by_role("region", name="tiny")).to_contain_text("until idle")
    expect(page.get_by_role("button", name="Load tiny")).to_have_count(0)

    expect(page.get_by_role("listitem").filter(has_text="bert-reranker")).to_contain_text("bert · rerank")
    click(page, "Load first")
    card = page.get_by_role("region", name="first")
    expect(card).to_contain_text("until unloaded")
    card.get_by_role("button", name="Unload").click()
    expect(page.get_by_role("button", name="Load first")).to_be_enabled()


def test_a_stuck_engine_is_not_shown_as_ready(server, visit, gates):
    page = visit(server)
    (gates / "step").touch()
    say(page, "Hello")
    expect(page.locator("#health")).to_have_text("Stuck")
    (gates / "step").unlink()
    expect(page.locator("#health")).to_have_text("Ready")
