import pytest

QUERY, DOCUMENTS = "roses", ["hello world", "roses are red", "a", "roses are red", "violets"]


@pytest.fixture
async def client(serve):
    return await serve("bert-reranker")


def rerank(client, path="/v1/rerank", **fields):
    return client.post(path, **{"query": QUERY, "documents": DOCUMENTS} | fields)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
async def test_the_best_comes_first_and_ties_go_by_index(client, path):
    scores = client.engine.rerank(QUERY, DOCUMENTS).tolist()
    assert scores[1] == scores[3] and len(set(scores)) == 4
    reply = await rerank(client, path)
    assert reply["results"] == [
        {"index": index, "relevance_score": scores[index], "document": {"text": DOCUMENTS[index]}}
        for index in sorted(range(5), key=lambda index: -scores[index])
    ]
    assert reply["usage"]["total_tokens"] > 5 and "cism_warnings" not in reply


async def test_the_results_can_be_fewer_and_bare(client):
    results = (await rerank(client))["results"]
    for top_n, count in ((2, 2), (0, 5), (99, 5), (None, 5)):
        assert (await rerank(client, top_n=top_n))["results"] == results[:count]
    bare = (await rerank(client, return_documents=False))["results"]
    assert bare == [{"index": r["index"], "relevance_score": r["relevance_score"]} for r in results]


async def test_an_object_is_scored_by_its_text_and_comes_back_whole(client):
    objects = [{"text": text, "id": index} for index, text in enumerate(DOCUMENTS)]
    plain = (await rerank(client))["results"]
    assert (await rerank(client, documents=objects))["results"] == [
        result | {"document": objects[result["index"]]} for result in plain
    ]


async def test_what_is_cut_or_skipped_is_reported(client):
    (warning,) = (await rerank(client, documents=["a", "hello " * 2000]))["cism_warnings"]
    assert warning.endswith("documents: 1.")
    (warning,) = (await rerank(client, rank_fields=["title"], truncation=True))["cism_warnings"]
    assert warning.startswith("`rank_fields` was skipped")
    assert "cism_warnings" not in await rerank(client, rank_fields=["text"], max_tokens_per_doc=4096)


async def test_only_the_start_of_a_document_is_scored_if_asked(client):
    reply = await rerank(client, documents=["a", "a b c d"], max_tokens_per_doc=2)
    scores = {result["index"]: result["relevance_score"] for result in reply["results"]}
    assert [scores[0], scores[1]] == client.engine.rerank(QUERY, ["a", "a b"]).tolist()
    assert reply["cism_warnings"] == ["Only the first 2 tokens were scored of these documents: 1."]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"query": ""}, "query", "empty"),
        ({"query": "hello " * 2000}, "query", "no room"),
        ({"documents": []}, "documents", "not 0"),
        ({"documents": ["a", ""]}, "documents", "documents[1] is empty"),
        ({"documents": ["a", {"title": "b"}]}, "documents", "documents[1]"),
        ({"max_tokens_per_doc": -1}, "max_tokens_per_doc", "at least 1"),
        ({"top_n": -1}, "top_n", "0"),
    ],
)
async def test_mistakes_are_named(client, fields, param, words):
    error = await client.refusal("/v1/rerank", **{"query": QUERY, "documents": DOCUMENTS} | fields)
    assert error["param"] == param and words in error["message"]
