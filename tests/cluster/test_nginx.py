"""The nginx configuration in docs/deploy.md, in front of a real server."""

import json
import re
import time
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from bench import servers

HOST = "llm.example.com"


@pytest.fixture
def server(smollm2):
    with servers.cism(smollm2, "--allow-host", HOST, "--threads", 1) as server:
        yield server


@pytest.fixture
def proxy(server, tmp_path):
    (block,) = re.findall(
        r"```nginx\n(.*?)```", (Path(__file__).parents[2] / "docs/deploy.md").read_text(), re.DOTALL
    )
    port = servers.free_port()
    block = block.replace("listen 8080", f"listen 127.0.0.1:{port}").replace(":8000", f":{server.port}")
    folders = "".join(
        f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    config = tmp_path / "nginx.conf"
    config.write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders} {block} }}"
    )
    with servers.launch(["nginx", "-p", tmp_path, "-e", "stderr", "-c", config], port, "/ready"):
        yield f"http://127.0.0.1:{port}"


def test_a_pages_stream_flows_through_nginx_and_stops_when_the_client_leaves(server, proxy):
    def stats():
        return next(iter(server.call("/v1/stats")["models"].values()))

    body = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "spec_k": 0, "stream": True}
    headers = {"Host": HOST, "Origin": f"https://{HOST}"}
    with urlopen(Request(f"{proxy}/v1/completions", json.dumps(body).encode(), headers)) as response:
        assert response.readline().startswith(b"data: {")
        assert stats()["running"] == 1
    while stats()["running"]:
        time.sleep(0.05)
    assert stats()["completion_tokens"] < 8000
