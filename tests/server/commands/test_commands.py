import io
import json
import os
import signal
import subprocess
import sys

import pytest

from cism_core import Engine, SamplingParams, kernels
from cism_core.api.options import PRECISIONS
from cism_core.host.machine import default_threads
from cism_server.cli import main
from cism_server.commands.chat import _CONTROLS
from tests import tiny
from tests.server.harness import user
from tests.tiny import seeing


def chat(monkeypatch, lines, *arguments):
    """Types the lines at a terminal; or pipes them in, if they are bytes."""
    if isinstance(lines, bytes):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
    else:
        monkeypatch.setattr(sys, "stdin", typed := io.StringIO("\n".join(lines)))
        typed.isatty = lambda: True
        monkeypatch.setattr("builtins.input", lambda prompt: typed.readline() or "/exit")
    return main(["chat", *map(str, arguments), "--threads", "1"])


def test_a_piped_document_and_a_prompt_are_one_turn(monkeypatch, capsys, load):
    engine = load()
    expected = engine.generate(engine.format_chat(user("one\n\n/exit\ntwo\n\nSum up")), 9).text
    piped = "\ufeffone\r\n\r\n/exit\r\ntwo\r\n".encode()
    assert chat(monkeypatch, piped, engine.source, "Sum up", "--max-tokens", 9) == 0
    assert capsys.readouterr().out == _CONTROLS.sub("", expected) + "\n"
    assert chat(monkeypatch, b" ", engine.source) == 1


def test_chat_takes_a_picture_by_its_flag_or_dropped_on_the_terminal(monkeypatch, capsys, load, tmp_path):
    engine, path = load("idefics3"), tmp_path / "my scan.PNG"
    seeing.picture(30, 30).save(path)
    request = engine.prepare_chat([seeing.asking(path, "What?")], SamplingParams(max_tokens=9))
    expected = _CONTROLS.sub("", engine.complete([request])[0].text) + "\n"
    escaped = str(path).replace(" ", "\\ ")
    for lines, *more in (([], "What?", "--image", path), ([f"'{path}' What?"],), ([f"What? {escaped}"],)):
        assert chat(monkeypatch, lines, engine.source, *more, "--max-tokens", 9) == 0
        assert capsys.readouterr().out == expected


def test_chat_remembers_the_conversation_until_it_is_cleared(monkeypatch, capsys, smollm2):
    engine = Engine.from_pretrained(smollm2)
    opening = [{"role": "system", "content": "Be brief."}]

    def reply(messages):
        return engine.generate(engine.format_chat(opening + messages), 6).text

    first = reply(user("I am Ada."))
    second = reply([*user("I am Ada."), {"role": "assistant", "content": first}, *user("Who am I?")])
    afresh = reply(user("Who am I?"))
    monkeypatch.setenv("CISM_MAX_TOKENS", "6")
    lines = ["I am Ada.", "Who am I?", "/clear", "", "Who am I?", "/exit", "unread"]
    assert chat(monkeypatch, lines, smollm2, "--system", "Be brief.") == 0
    out, err = capsys.readouterr()
    assert out == f"{first}\n{second}\n{afresh}\n" and second != afresh
    assert err.count("tokens/s") == 3


def test_chat_survives_a_full_context_and_prints_no_control_characters(monkeypatch, capsys, tiny_llama):
    lines = ["~" * 700, "hello"]
    options = ("--context-length", 600, "--temperature", 2, "--seed", 1)
    assert chat(monkeypatch, lines, tiny_llama, *options) == 0
    out, err = capsys.readouterr()
    engine = Engine.from_pretrained(tiny_llama, context_length=600)
    raw = engine.generate(engine.format_chat(user("hello")), None, temperature=2, seed=1).text
    controls = {chr(code) for code in (*range(32), *range(127, 160))} - set("\n\t")
    assert "/clear starts afresh.\n" in err and controls & set(raw)
    assert out == "".join(character for character in raw if character not in controls) + "\n"


def test_chat_takes_a_draft_model_and_refuses_one_with_another_vocabulary(monkeypatch, capsys, tiny_model):
    model, options = tiny_model("llama"), ("--max-tokens", "20", "--spec-k", "3")
    replies = []
    for drafting in ((), ("--draft-model", model)):
        assert chat(monkeypatch, ["Hello"], model, *options, *drafting) == 0
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != "\n"
    assert chat(monkeypatch, [], model, "--draft-model", tiny_model("llama2")) == 1
    assert "another vocabulary" in capsys.readouterr().err


def test_chat_refuses_a_model_without_a_template_at_once(monkeypatch, capsys, tiny_model):
    assert chat(monkeypatch, [], tiny_model("gpt2")) == 1
    assert "--chat-template" in capsys.readouterr().err


def test_ctrl_c_stops_the_reply_and_not_the_chat(smollm2):
    command = [sys.executable, "-m", "cism_server", "chat", smollm2, "--threads", "1"]
    keyboard, terminal = os.openpty()
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(keyboard, b"Write a long story about a lighthouse.\n/exit\n")
        process.stdout.read(len("\n> ") + 1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0 and b"stopped" in err


def test_bench_prints_the_sweep_as_json_or_as_a_table(capsys, tiny_llama):
    command = ["bench", str(tiny_llama), "--max-tokens", "8", "--threads", "2", "--spec-sweep", "0,3"]
    assert main([*command, "--json", "--no-act-sweep"]) == 0
    trials = [(trial["sweep"], trial["setting"]) for trial in json.loads(capsys.readouterr().out)["trials"]]
    assert trials == [("threads", "1"), ("threads", "2"), ("spec_k", "0"), ("spec_k", "3")]
    assert main(command) == 0
    assert capsys.readouterr().out.count("fastest") == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "any", "--spec-sweep", "17"], "spec_sweep"),
        (["chat", "any", "--temperature", "3"], "temperature"),
        (["cluster", "any", "--replicas", "0"], "replica"),
    ],
)
def test_a_bad_option_is_one_line_before_any_model_is_opened(capsys, arguments, cause):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_info_sizes_the_kv_precision_that_is_asked_for(capsys, smollm2):
    assert main(["info", smollm2, "--kv-precision", "int8"]) == 0
    sizes = {line.split()[3] for line in capsys.readouterr().out.splitlines()[-len(PRECISIONS) :]}
    assert sizes == {f"{1000 * 30 * 3 * 2 * (64 + 4) / 2**20:.1f}"}  # layers, heads, a key and a value


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma4"])
def test_info_gives_the_cache_that_a_whole_context_needs(capsys, tmp_path, name):
    folder = tiny.build(name, tmp_path / name)
    assert main(["info", str(folder)]) == 0
    megabytes = float(capsys.readouterr().out.splitlines()[-len(PRECISIONS)].split()[5].replace(",", ""))
    with Engine.from_pretrained(folder, "fp32", kv_cache_mb=megabytes * 1.05) as engine:
        whole = engine.model.architecture.max_context
        assert engine.context_length == whole
        engine.configure(kv_cache_mb=megabytes * 0.95)
        assert engine.context_length < whole


def test_info_gives_the_sizes_that_a_load_would(capsys, smollm2):
    assert main(["info"]) == 0
    machine = capsys.readouterr().out
    assert kernels()[0] in machine and default_threads()[1] in machine
    assert main(["info", smollm2]) == 0
    rows = {
        line.split()[0]: line.split()[1] for line in capsys.readouterr().out.splitlines()[-len(PRECISIONS) :]
    }
    assert tuple(rows) == PRECISIONS
    assert float(rows["fp32"]) == pytest.approx(134_515_008 * 4 / 2**20, rel=0.01)  # its parameters
    assert float(rows["int8"]) == pytest.approx(Engine.from_pretrained(smollm2).info.weight_mb, rel=0.01)
