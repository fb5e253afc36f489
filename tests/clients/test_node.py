"""Clients from npm. The agents run beside their server, in a network namespace that has only loopback."""

import json
import os
import shutil
import subprocess
from pathlib import Path

NODE = Path(os.environ["NODE_CLIENTS"])
PROGRAMS = NODE / "node_modules/.bin"
_BESIDE_THE_SERVER = """
ip link set lo up
$CISM serve ibm-granite/granite-4.0-350m --served-name granite --local-files-only 2>server.log &
trap "kill $!" EXIT
for _ in $(seq 600); do grep -q "Serving on" server.log && break; sleep 0.5; done
env -i PATH="$PATH" HOME="$PWD" timeout 900 env "$@" </dev/null
"""


def run_isolated(folder, *command):
    (folder / "code.txt").write_text("The code word is marmalade.\n")
    isolated = ["unshare", "--net", "--map-root-user", "bash", "-c", _BESIDE_THE_SERVER, "-", *command]
    done = subprocess.run(isolated, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr + (folder / "server.log").read_text()
    print(done.stdout[-3000:], (folder / "server.log").read_text())
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_vercel_ai_sdk_holds_three_turns(granite_url):
    script = shutil.copy(Path(__file__).with_name("node") / "three_turns.js", NODE)
    chat = json.loads(
        subprocess.run(["node", script, granite_url], stdout=subprocess.PIPE, check=True).stdout
    )
    assert "Paris" in chat["replies"][1] and "Ada" in chat["replies"][2]
    assert [item.get("type") for item in chat["input"]].count("item_reference") == 2


def test_claude_code_finishes_a_turn_with_a_tool(tmp_path):
    events = run_isolated(
        tmp_path,
        *("ANTHROPIC_BASE_URL=http://127.0.0.1:8000", "ANTHROPIC_API_KEY=unused"),
        *("CLAUDE_CODE_MAX_CONTEXT_TOKENS=32768", "CLAUDE_CODE_MAX_OUTPUT_TOKENS=512"),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1",
        *(
            PROGRAMS / "claude",
            "--model",
            "granite",
            "--tools",
            "Read",
            "--allowedTools",
            "Read",
            "--max-turns",
            "4",
        ),
        *("--output-format", "stream-json", "--verbose"),
        *("-p", f"Read the file {tmp_path}/code.txt with the Read tool, and tell me the code word."),
    )
    results = [part for event in events if event["type"] == "user" for part in event["message"]["content"]]
    assert "marmalade" in str(results)
    assert (events[-1]["type"], events[-1]["subtype"]) == ("result", "success")


def test_codex_finishes_a_turn_with_a_tool(tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(
        'model = "granite"\nmodel_provider = "cism"\nmodel_context_window = 32768\n'
        '[model_providers.cism]\nname = "CISM"\n'
        'base_url = "http://127.0.0.1:8000/v1"\nwire_api = "responses"\n'
    )
    events = run_isolated(
        tmp_path,
        *(PROGRAMS / "codex", "exec", "--json", "--skip-git-repo-check"),
        # Left to itself, so small a model adds optional arguments that Codex refuses together.
        '<tool_call>\n{"name": "exec_command", "arguments": {"cmd": "cat code.txt"}}\n</tool_call>\n'
        "Repeat this tool call exactly.",
    )
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    assert any("marmalade" in item.get("aggregated_output", "") for item in items)
    assert events[-1]["type"] == "turn.completed"
