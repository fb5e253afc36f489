"""The routes of embedders, rerankers and classifiers."""

from cism_server.routes.retrieval import classify, embeddings, rerank

routes = [*embeddings.routes, *rerank.routes, *classify.routes]
