"""Comparing texts and ranking documents."""

import numpy as np
import pytest
from playwright.sync_api import expect

from cism_core import Engine
from tests.console.driving import click, load, say

QUERY, DOCUMENTS = "roses", ["hello world", "<b>roses</b> are red", "a"]


def shown(page, name):
    rows = page.locator(f"#{name} .scored li")
    expect(rows).to_have_count(len(DOCUMENTS))
    return [(row.locator("span").inner_text(), float(row.locator("data").inner_text())) for row in rows.all()]


def best_first(scores):
    return [(DOCUMENTS[index], pytest.approx(scores[index], abs=6e-4)) for index in np.argsort(-scores)]


def test_texts_are_ordered_by_the_models_scores(page, model_dir):
    click(page, "Retrieval", "link")
    click(page, "Compare")
    expect(page.locator("#similarity").get_by_role("alert")).to_contain_text("No loaded model embeds")
    for name in ("bert", "bert-reranker"):
        load(page, name)
        expect(page.locator("#loads")).to_have_text(f"{name} · int8 is ready.")
    click(page, "Retrieval", "link")
    page.get_by_label("Query", exact=True).fill(QUERY)
    page.get_by_label("Documents").fill("\n\n".join(DOCUMENTS))
    click(page, "Compare")
    click(page, "Rank")
    with Engine.from_pretrained(model_dir / "bert", threads=1) as engine:
        cosines = (
            engine.embed(DOCUMENTS, input_type="document") @ engine.embed([QUERY], input_type="query")[0]
        )
    assert shown(page, "similarity") == best_first(cosines)
    with Engine.from_pretrained(model_dir / "bert-reranker", threads=1) as engine:
        assert shown(page, "ranking") == best_first(engine.rerank(QUERY, DOCUMENTS))

    page.get_by_label("Documents").fill("hello" * 15 + " hello" * 1000)
    click(page, "Rank")
    expect(page.locator("#ranking").get_by_label("Warnings")).to_contain_text("Only the first")
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_the_playground_offers_only_models_that_generate(server, visit):
    page = visit(server)
    load(page, "bert")
    expect(page.get_by_label("bert", exact=True)).to_contain_text("embedding")
    expect(page.locator("#model option")).to_have_text(["first · int8"])
    page.get_by_label("first", exact=True).get_by_role("button", name="Unload").click()
    expect(page.locator("#model option")).to_have_text(["No model"])
    click(page, "Playground", "link")
    expect(say(page, "Hello").get_by_role("alert")).to_contain_text("No loaded model generates text")
