"""The real Hub client against a small hub on loopback. It reads its settings once, hence child processes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from cism_core.loading import download
from tests import tiny
from tests.reference import adapters

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
TOKEN = "hf_made_up_for_this_test"

CHILD = """
import json, sys
from cism_core.api.errors import ModelError
from cism_core.loading.checkpoint import open_checkpoint

for model, options in json.loads(sys.argv[1]):
    fractions = []
    try:
        opened = open_checkpoint(model, progress=lambda _, part: fractions.append(part), **options)
        files = sorted(path.name for path in opened.folder.iterdir())
        result = {"id": opened.model_id, "family": opened.architecture.model_type, "files": files}
        result |= {"notices": opened.notices, "template": bool(opened.chat_template)}
    except ModelError as error:
        result = {"error": str(error)}
    print(json.dumps(result | {"fractions": fractions, "heavy": "huggingface_hub.hf_api" in sys.modules}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.page:
            return self.reply(200, {"Content-Type": "text/html"}, self.server.page)
        if self.path.startswith("/xet"):
            return self.serve_xet()
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, action, revision, *filename = path.split("/")
        self.server.requests.append((name, *filename))
        revision = next((branch for branch, commit in COMMITS.items() if commit == revision), revision)
        folder = self.server.root / name / revision
        if not folder.parent.exists():
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif not folder.exists():
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            self.reply(200, {}, json.dumps({"id": name, "siblings": files}).encode())
        elif name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            data = (folder / filename[0]).read_bytes()
            headers = {"X-Repo-Commit": COMMITS[revision], "ETag": hashlib.sha256(data).hexdigest()}
            if self.server.xet_status and filename[0].endswith(".safetensors"):
                headers |= {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": f"{self.address}/xet-token"}
            self.reply(200, headers, data)
        return None

    do_HEAD = do_POST = do_GET

    @property
    def address(self):
        return f"http://127.0.0.1:{self.server.server_port}"

    def serve_xet(self):
        """Hands out a token for a storage service that then fails."""
        if self.path != "/xet-token":
            self.server.requests.append(("xet",))
            return self.reply(self.server.xet_status, {})
        url, token, expiry = f"{self.address}/xet", "made-up", 2**32
        headers = {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": token, "X-Xet-Token-Expiration": expiry}
        return self.reply(
            200, headers, json.dumps({"casUrl": url, "accessToken": token, "exp": expiry}).encode()
        )

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    root = tmp_path / "hub"
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md"):
        (tiny.build("llama2", root / "chat/main") / extra).touch()
    tiny.build("mistral", root / "chat/v2")
    tiny.build("llama", root / "gated/main")
    tiny.build("mistral", root / "experts/main", model_type="mixtral", num_local_experts=4)
    tiny.build("gpt2", root / "base/main")
    (root / "gguf/main").mkdir(parents=True)
    (root / "gguf/main/model.gguf").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests, server.page, server.xet_status = root, [], None, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    def python(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            **variables,
        }
        command, root = [sys.executable, *arguments], Path(__file__).parents[2]
        return subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=60)

    return python


@pytest.fixture
def load(python):
    def load(*models, **variables):
        child = python("-c", CHILD, json.dumps(models), **variables)
        assert (child.returncode, child.stderr) == (0, "")
        return [json.loads(line) for line in child.stdout.splitlines()]

    return load


def test_only_needed_files_are_downloaded_and_then_no_network_is_used(hub, load):
    sizing, first, tagged, _ = load(
        ("o/chat", {"random_weights": True}), ("o/chat", {}), ("o/chat", {"revision": "v2"}), ("o/base", {})
    )
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert sizing["files"] == [
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ]
    assert first["files"] == sorted(sizing["files"] + shards)
    assert (first["id"], first["family"], tagged["family"]) == ("o/chat", "llama", "mistral")
    assert first["fractions"] == sorted(first["fractions"])
    assert 0 < first["fractions"][0] < first["fractions"][-1] == 1

    hub.requests.clear()
    again = load(
        ("o/chat", {}),
        ("o/chat", {"revision": "v2", "local_files_only": True}),
        ("o/chat", {"revision": COMMITS["v2"]}),
        ("o/base", {}),  # it has no template, and the cache now knows that
    )
    assert [result["family"] for result in again] == ["llama", "mistral", "mistral", "gpt2"]
    assert hub.requests == []
    assert not again[-1]["heavy"] and first["heavy"]


def test_an_adapter_is_downloaded_with_its_base(hub, load, tmp_path):
    for name, changes in (
        ("tuned", {"base_model_name_or_path": "o/narrow"}),
        ("local", {}),  # it names a folder of this machine
        ("dora", {"use_dora": True}),
    ):
        shutil.copytree(adapters.build("resized", tmp_path / name, **changes), hub.root / name / "main")
    adapters.build_base("resized", hub.root / "narrow/main")
    tuned, local, dora = load(("o/tuned", {}), ("o/local", {}), ("o/dora", {}))
    assert (tuned["id"], tuned["family"], tuned["notices"]) == ("o/tuned", "llama", [])
    assert tuned["files"] == sorted(os.listdir(hub.root / "tuned/main"))
    assert "not a Hugging Face id" in local["error"] and "use_dora" in dora["error"]
    assert ("dora", "adapter_model.safetensors") not in hub.requests
    hub.requests.clear()
    assert load(("tuned", {}))[0]["id"] == "o/tuned" and hub.requests == []


def test_what_cannot_be_downloaded_is_refused_in_one_line(hub, load):
    cases = {
        "check the name": ("o/absent", {}),
        "accept its terms at https://huggingface.co/o/gated, and set HF_TOKEN": ("o/gated", {}),
        "no revision 'v9'": ("o/chat", {"revision": "v9"}),
        "not a revision": ("o/chat", {"revision": "../v2"}),
        "--local-files-only": ("o/chat", {"local_files_only": True}),
        "GGUF": ("o/gguf", {}),
        "mixture of experts": ("o/experts", {}),
    }
    for cause, result in zip(cases, load(*cases.values()), strict=True):
        assert cause in result["error"] and "\n" not in result["error"]
    assert ("experts", "config.json") in hub.requests
    assert ("experts", "model.safetensors") not in hub.requests


@pytest.mark.parametrize(("model", "cause"), [("o/gated", "it is gated"), ("o/absent", "no such folder")])
def test_the_server_exits_with_that_one_line(python, model, cause):
    child = python("-m", "cism_server", "serve", model, "--port", "0")
    (line,) = child.stderr.splitlines()
    assert child.returncode == 1 and cause in line


def test_a_token_opens_a_gated_model(load):
    assert load(("o/gated", {}), HF_TOKEN=TOKEN)[0]["family"] == "llama"


def test_offline_mode_is_honoured(hub, load):
    assert "HF_HUB_OFFLINE" in load(("o/chat", {}), HF_HUB_OFFLINE="1")[0]["error"]
    assert hub.requests == []


def test_a_hub_that_cannot_be_reached_is_one_line(hub, load):
    hub.shutdown()
    hub.server_close()
    assert "check the network" in load(("o/chat", {}))[0]["error"]


@pytest.mark.parametrize("page", [b"<html>Sign in to the network</html>", b"[]"])
def test_something_else_at_the_hubs_address_is_one_line(hub, load, page):
    hub.page = page
    assert "check HF_ENDPOINT" in load(("o/chat", {}))[0]["error"]


@pytest.mark.parametrize("status", [403, 503])
def test_a_failure_of_xet_storage_is_one_line(hub, load, status):
    hub.xet_status = status
    (result,) = load(("o/chat", {}), HF_XET_CLIENT_RETRY_MAX_ATTEMPTS="0")
    assert "HF_HUB_DISABLE_XET=1" in result["error"] and "\n" not in result["error"]
    assert ("xet",) in hub.requests


def test_xets_two_bars_make_one_rising_fraction(capsys):
    fractions = []
    bars = download._bar_class(lambda _, done: fractions.append(done))
    with XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=bars) as xet:
        for received, written in [(40, 0), (70, 10), (80, 100)]:
            rates = {"total_bytes_completion_rate": 1, "total_transfer_bytes_completion_rate": 1}
            sizes = {"total_transfer_bytes_completed": received, "total_bytes_completed": written}
            xet.update_progress(SimpleNamespace(total_bytes=100, **sizes, **rates), {})
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] == 1
    assert capsys.readouterr().err == ""


@pytest.fixture
def half_cached(hub, tmp_path):
    """What a program that wanted only the config, the tokenizer and the weights left in the cache."""
    repository = tmp_path / "home/hub/models--o--gated"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMITS["main"])
    snapshot = tiny.build("llama", repository / "snapshots" / COMMITS["main"])
    for name in ("chat_template.jinja", "generation_config.json", "tokenizer_config.json"):
        (snapshot / name).unlink()
    return "o/gated"


def test_what_another_program_left_out_is_fetched_once(hub, load, half_cached):
    (first,) = load((half_cached, {}), HF_TOKEN=TOKEN)
    assert (first["template"], first["notices"]) == (True, [])
    assert first["files"] == sorted(path.name for path in (hub.root / "gated/main").iterdir())
    assert ("gated", "model.safetensors") not in hub.requests
    hub.requests.clear()
    assert load((half_cached, {}))[0]["template"] and hub.requests == []


def test_what_cannot_be_fetched_is_named_and_the_model_loads(hub, load, half_cached):
    offline, refused = load((half_cached, {"local_files_only": True}), (half_cached, {}))
    hub.shutdown()
    hub.server_close()
    (down,) = load((half_cached, {}))
    for result, cause in [(offline, "--local-files-only"), (refused, "gated"), (down, "check the network")]:
        (notice,) = result["notices"]
        assert "chat_template.jinja" in notice and cause in notice and not result["template"]


def test_a_cache_that_was_filled_by_hand_loads_offline(load, half_cached, tmp_path):
    repository = tmp_path / "home/hub/models--o--gated"
    (repository / "refs/main").write_text(COMMITS["main"] + "\n")
    modules = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    tiny.write_json(repository / "snapshots" / COMMITS["main"] / "modules.json", modules)
    (result,) = load((half_cached, {"local_files_only": True}))
    assert result["family"] == "llama" and "1_Pooling/config.json" in result["notices"][0]
