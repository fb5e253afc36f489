"""Ollama's API."""

from cism_server.routes.ollama import embed, generate, models

routes = [*generate.routes, *embed.routes, *models.routes]
