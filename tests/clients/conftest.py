"""Other projects' clients against a real server. `make test-clients` runs these in their own environment."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="session")
def start_server():
    """Starts the command in `$CISM`, and gives its base URL."""
    with ExitStack() as stack:

        def start(*arguments):
            command = [*shlex.split(os.environ["CISM"]), "serve", *arguments, "--port", "0"]
            process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
            stack.callback(process.terminate)
            log = ""
            for line in process.stderr:
                log += line
                if address := re.search(r"Serving on (\S+)\. ", line):
                    return f"{address[1]}/v1"
            pytest.fail(log)

        yield start


@pytest.fixture(scope="session")
def granite_url(start_server):
    """One server, with an embedder and a reranker beside the chat model."""
    models = {
        "granite": "ibm-granite/granite-4.0-350m",
        "embedder": "sentence-transformers/all-MiniLM-L6-v2",
        "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    }
    return start_server(*models.values(), "--served-name", ",".join(models))
