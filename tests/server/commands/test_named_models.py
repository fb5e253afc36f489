"""`cism create`, and the names that it makes."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from cism_core import Engine, list_prepared
from cism_core.store.presets import Turn, find_preset, list_presets
from cism_server.cli import main
from cism_server.http.keys import SERVICE
from tests import tiny
from tests.reference import adapters
from tests.server.harness import CHAT, HELLO, MESSAGES, RESPONSES

MODELFILE = '''\ufeff# A pirate
from ./base
PARAMETER temperature 1.0  # wild
parameter\tseed 7
PARAMETER stop "<|x|>"
PARAMETER stop User:
PARAMETER num_predict 9
PARAMETER num_ctx 4096
LICENSE """MIT
FROM nowhere"""
SYSTEM """
Say "arr".
# Always.
"""
MESSAGE user Who's there?
MESSAGE assistant "A "pirate" of
old"
'''.replace("\n", "\r\n")
SAMPLING = {"temperature": 1.0, "seed": 7, "stop": ["<|x|>", "User:"], "max_tokens": 9}
SYSTEM = 'Say "arr".\n# Always.'
TURNS = [{"role": "user", "content": "Who's there?"}, {"role": "assistant", "content": 'A "pirate" of\nold'}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CISM_CACHE_DIR", str(tmp_path / "store"))
    tiny.build("llama", tmp_path / "base")
    return tmp_path


def create(folder, text, *arguments):
    (folder / "Modelfile").write_bytes(text.encode())
    return main(["create", "pirate", "-f", str(folder / "Modelfile"), *arguments])


def test_a_modelfile_is_read_as_people_write_one_and_a_name_can_be_built_on(folder, capsys):
    assert create(folder, MODELFILE) == 0 and "num_ctx is skipped" in capsys.readouterr().err
    preset = find_preset("Pirate:latest")
    assert (preset.base, preset.system, preset.sampling) == ("base", SYSTEM, SAMPLING)
    assert preset.messages == tuple(Turn(**turn) for turn in TURNS)
    assert (
        main(["create", "calm:v2", "--from", "pirate", "--set", "temperature=0", "--set", "num_predict=-1"])
        == 0
    )
    calm = find_preset("calm:v2")
    assert (calm.base, calm.system, calm.sampling["temperature"], "max_tokens" in calm.sampling) == (
        "base",
        SYSTEM,
        0,
        False,
    )
    assert main(["show", "pirate"]) == main(["list"]) == main(["rm", "pirate"]) == 0
    shown = capsys.readouterr().out
    assert "# Always." in shown and "llama" in shown and "from base" in shown and list_presets() == [calm]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('TEMPLATE """{{ .Prompt }}"""', "Line 2 of Modelfile: CISM does not run TEMPLATE"),
        ('SYSTEM """open', "Line 2 of Modelfile opens a quotation"),
        ("SYSTEM one\ntwo", "Line 3 of Modelfile starts with 'TWO'"),
        ("PARAMETER temperature 0,7", "must be a number"),
        ("PARAMETER temperature 9", "temperature must be"),
        ("PARAMETER temprature 1", "no parameter 'temprature'"),
        ("MESSAGE tool 1", "not from 'tool'"),
        ("ADAPTER ./lora.gguf", "ADAPTER must be a folder"),
    ],
)
def test_what_cannot_be_honoured_is_refused_and_nothing_is_saved(folder, capsys, line, message):
    assert create(folder, f"FROM ./base\n{line}\n") == 1
    assert message in capsys.readouterr().err and list_presets() == []


def test_a_name_that_was_stored_in_format_1_opens(folder):
    shutil.copytree(Path(__file__).parents[2] / "released/data/names-1", folder / "store/names")
    preset = find_preset("pirate")
    assert (preset.version, preset.system, preset.sampling, len(preset.messages)) == (1, SYSTEM, SAMPLING, 2)


async def test_a_name_is_its_bases_engine_with_defaults_on_every_protocol(folder, serve, capsys):
    client = await serve({}, on_demand=True)
    assert await asyncio.to_thread(create, folder, MODELFILE) == 0
    system, unlimited = (
        [{"role": "system", "content": SYSTEM}],
        {"max_tokens": None, "max_output_tokens": None},
    )
    expected = (await client.choice(CHAT, model="base", messages=[*system, *TURNS, *HELLO], **SAMPLING))[
        "message"
    ]
    chat = await client.post(CHAT, model="pirate", max_tokens=None)
    assert (chat["model"], chat["choices"][0]["message"]) == ("pirate", expected)
    assert (await client.post(RESPONSES, model="pirate", **unlimited))["output"][0]["content"][0][
        "text"
    ] == expected["content"]
    assert (await client.post(MESSAGES, model="pirate", max_tokens=9))["content"][0]["text"] == expected[
        "content"
    ]
    assert (await client.post("/api/chat", model="pirate:latest", messages=HELLO, stream=False))[
        "message"
    ] == expected

    own = [{"role": "system", "content": "Mine."}]
    overridden = await client.choice(CHAT, model="pirate", messages=[*own, *HELLO], options={"seed": 8})
    assert overridden == await client.choice(
        CHAT, model="base", messages=[*own, *TURNS, *HELLO], temperature=1, seed=8
    )
    assert list(client.app[SERVICE].registry.models) == ["base"]
    assert [(card["id"], card.get("parent")) for card in (await client.get("/v1/models"))["data"]] == [
        ("base", None),
        ("pirate", "base"),
    ]
    assert (await client.post("/api/show", model="pirate"))["system"] == SYSTEM

    port = ["--port", client.url.rpartition(":")[2]]
    capsys.readouterr()
    for command in (["ps"], ["stop", "pirate"], ["ps"]):
        assert await asyncio.to_thread(main, [*command, *port]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "MODEL",
        "base",
        "Stopped",
        "MODEL",
    ]
    assert (await client.choice(CHAT, model="pirate", max_tokens=None))["message"] == expected


async def test_a_name_finds_its_base_under_another_served_name(folder, serve):
    assert create(folder, MODELFILE) == 0
    with Engine.from_pretrained(folder / "base") as engine:
        client = await serve({"other": engine})
        assert (await client.post(CHAT, model="pirate", max_tokens=None))["usage"]["completion_tokens"] == 9


def test_an_adapter_becomes_the_base_if_from_names_its_own(folder, capsys):
    adapter = adapters.build("resized", folder / "lora")
    trained_on = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    assert (
        create(folder, f"FROM ./base\nADAPTER {adapter}") == 1 and "was trained on" in capsys.readouterr().err
    )
    assert create(folder, f"FROM {adapter / trained_on}\nADAPTER {adapter}") == 0
    assert [(model.name, model.source) for model in list_prepared()] == [
        (find_preset("pirate").base, str(adapter))
    ]
