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

from cism_core.sources import download
from cism_core.sources.hub import split_address
from tests import tiny
from tests.reference import adapters
from tests.tiny import pooling

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "converted": "c" * 40}
TOKEN = "hf_made_up_for_this_test"

CHILD = """
import json, sys
from cism_core.api.errors import ModelError
from cism_core import open_checkpoint

for model, options in json.loads(sys.argv[1]):
    fractions = []
    try:
        opened = open_checkpoint(model, progress=lambda _, part: fractions.append(part), **options)
        files = sorted(path.name for path in opened.folder.iterdir())
        result = {"id": opened.model_id, "family": opened.architecture.model_type, "files": files}
        result |= {"notices": opened.notices, "template": bool(opened.text.chat_template)}
        result |= {"embeds": bool(opened.pooler), "revision": opened.revision}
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
        if path.endswith("/discussions") or "/commits/" in path:
            return self.serve_pull_request(path)
        _, _, name, action, revision, *filename = path.split("/")
        self.server.requests.append((name, *filename))
        revision = next((branch for branch, commit in COMMITS.items() if commit == revision), revision)
        folder = self.server.root / name / revision
        if not folder.parent.exists():
            self.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif not folder.exists():
            self.reply(404, {} if self.server.is_mirror else {"X-Error-Code": "RevisionNotFound"})
        elif action == "tree":
            names = (str(file.relative_to(folder)) for file in folder.rglob("*.*"))
            files = [{"type": "file", "path": name, "size": 1, "oid": "0" * 40} for name in names]
            self.reply(200, {}, json.dumps(files).encode())
        elif action == "revision":
            files = [{"rfilename": str(file.relative_to(folder))} for file in folder.rglob("*.*")]
            weights = {"parameters": {"BF16": 1, "I32" if name == "awq" else "F32": 1}, "total": 2}
            self.reply(
                200,
                {},
                json.dumps(
                    {"id": name, "sha": COMMITS[revision], "siblings": files, "safetensors": weights}
                ).encode(),
            )
        elif name == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"X-Error-Code": "GatedRepo"})
        elif not folder.joinpath(*filename).exists():
            explained = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMITS[revision]}
            self.reply(404, {} if self.server.is_mirror else explained)
        else:
            data = folder.joinpath(*filename).read_bytes()
            headers = {"X-Repo-Commit": COMMITS[revision], "ETag": hashlib.sha256(data).hexdigest()}
            if self.server.xet_status and filename[0].endswith(".safetensors"):
                headers |= {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": f"{self.address}/xet-token"}
            self.reply(200, headers, data)
        return None

    do_HEAD = do_POST = do_GET

    @property
    def address(self):
        return f"http://127.0.0.1:{self.server.server_port}"

    def serve_pull_request(self, path):
        """One is open, which adds the commit "converted" to its parent."""
        author, parent = self.server.pull_request
        date = "2025-01-01T00:00:00.000Z"
        if "/commits/" in path:
            about = {"authors": [], "date": date, "title": "", "message": ""}
            answer = [{"id": COMMITS[name], **about} for name in ("converted", parent)]
        else:
            request = {"num": 7, "title": "Adding `safetensors` variant of this model", "status": "open"}
            request |= {"author": {"name": author}, "isPullRequest": True, "createdAt": date}
            request |= {"repo": {"name": "o/pickled", "type": "model"}}
            answer = {"discussions": [request], "count": 1, "start": 0}
        self.reply(200, {}, json.dumps(answer).encode())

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
    (root / "experts/main/tokenizer.json").unlink()
    tiny.build("llama", root / "awq/main", quantization_config={"quant_method": "awq"})
    tiny.build("gpt2", root / "base/main")
    (root / "gguf/main").mkdir(parents=True)
    (root / "gguf/main/model.gguf").touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.requests, server.page, server.xet_status = root, [], None, None
        server.is_mirror, server.pull_request = False, ("SFconvertbot", "main")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def python(hub, tmp_path):
    def python(*arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "CISM_CACHE_DIR": str(tmp_path / "store"),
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


def test_one_gguf_file_is_downloaded_by_the_name_of_its_quantisation(hub, load):
    shutil.copy(Path(__file__).with_name("gguf-files") / "llama3.gguf", hub.root / "gguf/main/tiny-Q8_0.gguf")
    first, absent = load(("o/gguf:Q8_0", {}), ("o/gguf:Q2_K", {}))
    assert (first["id"], first["files"], first["template"]) == ("o/gguf:Q8_0", ["tiny-Q8_0.gguf"], True)
    assert "no files for Q2_K; choose from model.gguf, Q8_0" in absent["error"]
    hub.requests.clear()
    again = load(("hf.co/o/gguf:q8_0", {}), ("https://huggingface.co/o/gguf/blob/main/tiny-Q8_0.gguf", {}))
    assert [result["family"] for result in again] == ["llama", "llama"] and hub.requests == []


def test_what_cannot_be_downloaded_is_refused_in_one_line(hub, load):
    cases = {
        "check the name": ("o/absent", {}),
        "accept its terms at https://huggingface.co/o/gated, and set HF_TOKEN": ("o/gated", {}),
        "no revision 'v9'": ("o/chat", {"revision": "v9"}),
        "not a revision": ("o/chat", {"revision": "../v2"}),
        "--local-files-only": ("o/chat", {"local_files_only": True}),
        "GGUF": ("o/gguf", {}),
        "mixture of experts": ("o/experts", {}),
        "already quantised": ("o/awq", {}),
    }
    for cause, result in zip(cases, load(*cases.values()), strict=True):
        assert cause in result["error"] and "\n" not in result["error"]
    assert ("experts", "config.json") in hub.requests
    assert not {("experts", "model.safetensors"), ("awq", "model.safetensors")} & {*hub.requests}


def test_a_wrong_revision_is_blamed_behind_a_mirror_and_offline(hub, load):
    hub.is_mirror = True
    online, _, offline = load(
        ("o/chat", {"revision": "v9"}),
        ("o/chat", {}),
        ("o/chat", {"revision": "v9", "local_files_only": True}),
    )
    assert "no revision 'v9'" in online["error"]
    assert "revision 'v9' is not in the cache" in offline["error"] and "has main" in offline["error"]


def test_what_came_from_a_mirror_loads_offline(hub, load):
    hub.is_mirror = True
    online, offline = load(("o/base", {}), ("o/base", {"local_files_only": True}))
    assert online["notices"] == offline["notices"] == []


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://huggingface.co/o/chat-1.5B", ("o/chat-1.5B", None)),
        (" huggingface.co/o/chat/\n", ("o/chat", None)),
        ("hf.co/o/chat?library=transformers#usage", ("o/chat", None)),
        ("http://www.huggingface.co/o/chat.git", ("o/chat", None)),
        ("https://huggingface.co/o/chat/tree/main", ("o/chat", None)),
        ("https://huggingface.co/o/chat/blob/v2/config.json", ("o/chat", "v2")),
        ("https://huggingface.co/o/chat/tree/refs%2Fpr%2F7", ("o/chat", "refs/pr/7")),
        ("https://huggingface.co/gpt2/tree/v2", ("gpt2", "v2")),
        ("https://huggingface.co/datasets/o", None),
        ("https://huggingface.co.example/o/chat", None),
        ("o/chat", None),
    ],
)
def test_an_address_names_a_model_and_its_revision(address, expected):
    assert split_address(address) == (expected or (address, None))


def test_a_pasted_address_loads(load):
    address = "https://huggingface.co/o/chat/tree/v2"
    tagged, asked = load((address, {}), (address, {"revision": "main"}))
    assert (tagged["id"], tagged["family"], tagged["revision"]) == ("o/chat", "mistral", "v2")
    assert asked["family"] == "llama"


@pytest.fixture
def pickled(hub):
    converted = pooling.build("bert", hub.root / "pickled/converted")
    (converted / "pytorch_model.bin").touch()
    shutil.copytree(converted, hub.root / "pickled/main")
    (hub.root / "pickled/main/model.safetensors").unlink()
    return "o/pickled"


def test_pickled_weights_are_taken_from_the_hubs_conversion(hub, load, python, pickled):
    (first,) = load((pickled, {}))
    assert first["embeds"] and "model.safetensors" in first["files"]
    assert ("pickled", "pytorch_model.bin") not in hub.requests
    assert python("-m", "cism_server", "prepare", pickled).returncode == 0
    hub.requests.clear()
    (again,) = load((pickled, {}))
    assert again["files"] == first["files"] and hub.requests == []


@pytest.mark.parametrize("pull_request", [("stranger", "main"), ("SFconvertbot", "v2")])
def test_a_strangers_conversion_or_one_of_another_commit_is_not_used(hub, load, pickled, pull_request):
    hub.pull_request = pull_request
    assert "only pickled weights" in load((pickled, {}))[0]["error"]


def test_a_bert_with_only_its_vocabulary_is_downloaded(hub, load):
    folder = pooling.build("bert", hub.root / "old/main")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    tiny.write_json(folder / "tokenizer_config.json", {})
    first, offline = load(("o/old", {}), ("o/old", {"local_files_only": True}))
    assert "vocab.txt" in first["files"] and offline["embeds"]


def test_an_adapter_beside_whole_weights_in_a_repository_goes_on_the_base_that_it_names(hub, load, tmp_path):
    """Those weights are often the merged ones, and transformers does not read them."""
    folder = adapters.build("all-linear", tmp_path, base_model_name_or_path="o/narrow")
    shutil.copytree(folder, adapters.build_base("all-linear", hub.root / "both/main"), dirs_exist_ok=True)
    adapters.build_base("all-linear", hub.root / "narrow/main")
    (result,) = load(("o/both", {}))
    assert "adapter_model.safetensors" in result["files"] and "model.safetensors" not in result["files"]
    assert ("narrow", "model.safetensors") in hub.requests


@pytest.mark.parametrize(("model", "cause"), [("o/gated", "it is gated"), ("o/absent", "no such folder")])
def test_the_server_exits_with_that_one_line(python, model, cause):
    child = python("-m", "cism_server", "serve", model, "--port", "0")
    (line,) = child.stderr.splitlines()
    assert child.returncode == 1 and cause in line


def test_prepare_takes_the_newest_commit_and_does_without_the_hub_if_it_must(hub, python, load, monkeypatch):
    def prepared_family():
        assert python("-m", "cism_server", "prepare", "o/chat").returncode == 0
        return load(("o/chat", {}))[0]["family"]

    assert prepared_family() == "llama"
    shutil.rmtree(hub.root / "chat/main")
    (hub.root / "chat/v2").rename(hub.root / "chat/main")
    monkeypatch.setitem(COMMITS, "main", "d" * 40)
    assert load(("o/chat", {}))[0]["family"] == "llama"
    assert prepared_family() == "mistral"
    hub.page = b"<html>Sign in to the network</html>"
    assert prepared_family() == "mistral"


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


def test_a_model_is_refused_without_what_cannot_be_fetched(hub, load, half_cached):
    offline, refused = load((half_cached, {"local_files_only": True}), (half_cached, {}))
    hub.shutdown()
    hub.server_close()
    (down,) = load((half_cached, {}))
    for result, cause in [(offline, "--local-files-only"), (refused, "gated"), (down, "check the network")]:
        assert "chat_template.jinja" in result["error"] and cause in result["error"]


@pytest.mark.parametrize("missing", ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"])
def test_an_embedder_is_refused_offline_without_its_pooling(load, tmp_path, missing):
    repository = tmp_path / "home/hub/models--o--vectors"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(COMMITS["main"])
    snapshot = pooling.build("bert", repository / "snapshots" / COMMITS["main"])
    assert load(("o/vectors", {}), HF_HUB_OFFLINE="1")[0]["embeds"]
    (snapshot / missing).unlink()
    assert f"the cache lacks {missing}," in load(("o/vectors", {}), HF_HUB_OFFLINE="1")[0]["error"]


def test_a_cache_that_was_filled_by_hand_loads_offline(load, half_cached, tmp_path):
    repository = tmp_path / "home/hub/models--o--gated"
    (repository / "refs/main").write_text(COMMITS["main"] + "\n")
    tiny.build("llama", repository / "snapshots" / COMMITS["main"])
    (result,) = load((half_cached, {"local_files_only": True}))
    assert result["template"] and "cannot embed" in result["notices"][0]
    (repository / "snapshots" / COMMITS["main"] / "chat_template.jinja").unlink()
    assert (
        "the cache lacks chat_template.jinja," in load((half_cached, {"local_files_only": True}))[0]["error"]
    )
