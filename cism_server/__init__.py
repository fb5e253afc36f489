"""Serves `cism_core` engines through the OpenAI HTTP API."""

from cism_server.app import create_app

__all__ = ["create_app"]
