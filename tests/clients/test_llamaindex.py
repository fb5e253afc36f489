from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai import OpenAIEmbedding
from llama_index.llms.openai_like import OpenAILike


def test_it_answers_from_an_index(granite_url):
    server = {"api_base": granite_url, "api_key": "unused"}
    chat = OpenAILike(model="granite", context_window=32_768, is_chat_model=True, **server)
    notes = [
        Document(text=text) for text in ("The ferry leaves at eight.", "A berth costs 23 euros a night.")
    ]
    index = VectorStoreIndex.from_documents(
        notes, embed_model=OpenAIEmbedding(model_name="embedder", **server)
    )
    assert "23" in str(index.as_query_engine(llm=chat, similarity_top_k=1).query("How much is a berth?"))
