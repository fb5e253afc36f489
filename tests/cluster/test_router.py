"""Two replicas behind the real vllm-router, started by `cism cluster`. Run by `make test-cluster`."""

import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.request import Request, urlopen

import msgspec
import openai
import pytest

KEY = "open-sesame"


def free_run_of_ports(length):
    while True:
        first = random.randrange(20_000, 30_000)  # below those that the system hands out
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + length):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def fetch(port, path, method="GET"):
    request = Request(
        f"http://127.0.0.1:{port}{path}", method=method, headers={"Authorization": f"Bearer {KEY}"}
    )
    with urlopen(request, timeout=60) as response:
        return response.read().decode()


class Cluster:
    def __init__(self, model, port, process, log):
        self.model, self.port, self.process, self.log = model, port, process, log
        self.replicas = (port + 1, port + 2)

    def wait_until_ready(self):
        deadline = time.monotonic() + 120
        for port, path in ((self.port, "/health"), *((port, "/ready") for port in self.replicas)):
            while True:
                assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()
                with suppress(OSError):
                    fetch(port, path)
                    break
                time.sleep(0.1)

    def sdk(self, port=None):
        return openai.OpenAI(base_url=f"http://127.0.0.1:{port or self.port}/v1", api_key=KEY, max_retries=0)

    def chat(self, messages, port=None, **fields):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        fields = {"model": self.model, "max_tokens": 8} | fields
        return self.sdk(port).chat.completions.create(messages=messages, **fields)

    def tokens_written(self):
        stats = (msgspec.json.decode(fetch(port, "/v1/stats")) for port in self.replicas)
        return [each["models"][self.model]["completion_tokens"] for each in stats]

    def counted(self, label):
        """The sum of the router's own counters that have this label."""
        return sum(map(int, re.findall(rf"{label}.*}} (\d+)", fetch(self.port + 3, "/metrics"))))


@pytest.fixture
def cluster(smollm2, tmp_path):
    port, log = free_run_of_ports(4), tmp_path / "log"
    command = [sys.executable, "-m", "cism_server", "cluster", smollm2, "--port", str(port)]
    environment = os.environ | {"CISM_API_KEY": KEY}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as process,
    ):
        try:
            cluster = Cluster(smollm2, port, process, log)
            cluster.wait_until_ready()
            yield cluster
        finally:
            process.terminate()
    for each in range(port, port + 4):  # it took its children with it
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", each))


def test_later_turns_return_to_the_replica_that_has_their_prefix(cluster):
    def converse(topic):
        messages, length = [{"role": "system", "content": f"{topic} is the subject. " * 12}], 0
        for question in ("Tell me one fact.", "And another?", "One more, please."):
            messages.append({"role": "user", "content": question})
            reply = cluster.chat(messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            assert reply.usage.prompt_tokens_details.cached_tokens >= length // 16 * 16
            length = reply.usage.prompt_tokens

    with ThreadPoolExecutor(4) as pool:  # at once, since a new prefix goes to the least busy replica
        list(pool.map(converse, ("Tides", "Bread", "Owls", "Chess")))
    assert all(cluster.tokens_written()), "one replica took everything, so the hits prove nothing"
    assert cluster.counted('outcome="missing_tokens"') == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, about completions
def test_the_router_gets_a_completions_tokens_from_the_render_route(cluster):
    create = cluster.sdk().completions.create
    replies = [
        create(model=cluster.model, prompt="Tides rise and fall. " * 12, max_tokens=1) for _ in range(4)
    ]
    assert all(reply.usage.prompt_tokens_details.cached_tokens for reply in replies[1:])
    assert cluster.counted('result="render"') >= 4 and cluster.counted('outcome="missing_tokens"') == 0


def test_a_seeded_request_gives_the_same_text_from_either_replica_and_streamed(cluster):
    fields = {"temperature": 1, "seed": 7, "max_tokens": 24, "extra_body": {"top_k": 3, "ignore_eos": True}}
    first, second = (cluster.chat("Tell me a story.", port, **fields) for port in cluster.replicas)
    assert (first.choices, first.system_fingerprint) == (second.choices, second.system_fingerprint)
    chunks = cluster.chat("Tell me a story.", stream=True, **fields)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == first.choices[0].message.content
    )
    assert cluster.chat("Tell me a story.", **fields | {"seed": 8}).choices != first.choices


def test_a_crowd_with_one_prefix_spreads_over_both_replicas(cluster):
    def ask(_):
        return cluster.chat(
            "Count upwards. " * 10, max_tokens=48, extra_body={"ignore_eos": True, "spec_k": 0}
        )

    ask(0)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, range(16)))
    assert min(cluster.tokens_written()) >= 3 * 48


def test_a_replica_can_be_drained_and_added_again(cluster):
    url = f"http://127.0.0.1:{cluster.replicas[0]}"

    def traffic(word):
        chats = [[{"role": "system", "content": f"{number} {word} " * 20}] for number in range(8)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda messages: cluster.chat(messages, max_tokens=1), chats))
        return cluster.tokens_written()

    fetch(cluster.port, f"/remove_worker?url={url}", "POST")
    assert traffic("before") == [0, 8]
    fetch(cluster.port, f"/add_worker?url={url}", "POST")
    assert traffic("after")[0] > 0


def test_requests_keep_succeeding_when_the_replica_that_served_them_is_killed(cluster):
    expected = cluster.chat("Name a river.").choices
    port = cluster.replicas[cluster.tokens_written().index(0) - 1]
    os.kill(int(re.search(rf"port {port} is process (\d+)", cluster.log.read_text())[1]), signal.SIGKILL)
    for _ in range(10):
        assert cluster.chat("Name a river.").choices == expected
    with pytest.raises(OSError):
        fetch(port, "/health")
