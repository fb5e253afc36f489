"""A small retrieval app on one server: embed, search, rerank, answer."""

import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from openai import OpenAI

NOTES = [
    "The ferry to the islands leaves from the south quay every morning at eight.",
    "Fuel is sold at the end of the north quay, except on Sundays.",
    "A visiting boat pays 23 euros a night for a berth at the pontoon.",
    "Visiting boats may take a berth at the pontoon for at most a week.",
    "The bakery on Mill Street is famous for its cardamom buns.",
    "Seals are often seen on the rocks at low tide.",
]
QUESTION, ANSWERING_NOTE, ANSWER = "How much does a visitor pay to moor for a night?", NOTES[2], "23"


@pytest.fixture
def client(granite_url):
    with OpenAI(base_url=granite_url, api_key="unused") as client:
        yield client


def best_of(client, found):
    """Neither library has a method for this route, but the `openai` client can post to any."""
    body = {"model": "reranker", "query": QUESTION, "documents": found, "top_n": 1}
    (result,) = client.post("/rerank", body=body, cast_to=object)["results"]
    return found[result["index"]]


def prompt(note):
    return f"{note}\n\nAnswer from the text above. {QUESTION}"


def test_through_the_openai_client(client):
    def embed(texts):
        return np.array(
            [item.embedding for item in client.embeddings.create(model="embedder", input=texts).data]
        )

    nearest = np.argsort(-(embed(NOTES) @ embed(QUESTION)[0]))[:3]
    note = best_of(client, [NOTES[index] for index in nearest])
    assert note == ANSWERING_NOTE
    messages = [{"role": "user", "content": prompt(note)}]
    reply = client.chat.completions.create(model="granite", messages=messages, max_tokens=40)
    assert ANSWER in reply.choices[0].message.content


def test_through_langchain(granite_url, client):
    server = {"base_url": granite_url, "api_key": "unused"}
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **server)
    found = InMemoryVectorStore.from_texts(NOTES, embeddings).similarity_search(QUESTION, k=3)
    note = best_of(client, [document.page_content for document in found])
    assert note == ANSWERING_NOTE
    assert ANSWER in ChatOpenAI(model="granite", max_tokens=40, **server).invoke(prompt(note)).text
