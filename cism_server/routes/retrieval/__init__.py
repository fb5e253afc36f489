"""The routes of embedders and rerankers."""

from cism_server.routes.retrieval import embeddings, rerank

routes = [*embeddings.routes, *rerank.routes]
