"""`cism run-batch`."""

import asyncio
import json
import subprocess
import sys
import time

import pytest

from cism_core import Engine
from cism_server.cli import main
from tests.reference.pooling import build_classifier
from tests.server.harness import CHAT, TEXT, user
from tests.tiny import pooling


def line(number, url=CHAT, **body):
    body = body or {
        "messages": user(f"ticket {number}"),
        "max_tokens": 1 + number % 9,
        "seed": number,
        "temperature": 1,
    }
    return json.dumps(
        {"custom_id": f"n{number}", "method": "POST", "url": url, "body": {"model": "gpt-4o"} | body}
    )


def arguments(model, folder):
    return [
        "run-batch",
        str(model),
        "-i",
        str(folder / "in.jsonl"),
        "-o",
        str(folder / "out.jsonl"),
        "--threads",
        "1",
    ]


def results(folder):
    return [json.loads(each) for each in (folder / "out.jsonl").read_bytes().splitlines()]


async def run(model, folder, lines):
    (folder / "in.jsonl").write_bytes(
        b"\xef\xbb\xbf" + b"\r\n".join(it.encode(errors="surrogateescape") for it in lines)
    )
    assert await asyncio.to_thread(main, arguments(model, folder)) == 0
    return results(folder)


async def test_each_line_gets_the_servers_reply_or_its_own_error(client, tiny_llama, tmp_path, capsys):
    good = [*map(line, range(5)), line(5, TEXT, prompt="roses", max_tokens=4, stream=True)]
    bad = [
        "{cut",
        "[]",
        '{"custom_id": "\udcff"}',
        line(6, "/v1/images"),
        line(7, messages=[]),
        line(8, "/v1/embeddings", input="a"),
    ]
    found = await run(tiny_llama, tmp_path, [*bad, "", *good])
    assert [each["response"]["status_code"] for each in found] == [400, 400, 400, 404, 400, 400, *[200] * 6]
    assert found[4]["custom_id"] == "n7" and found[4]["error"]["message"].startswith(
        "Line 5: Invalid `messages`"
    )
    assert "12 lines. 6 have an error" in capsys.readouterr().err
    for request, result in zip(map(json.loads, good), found[6:], strict=True):
        expected = await client.post(request["url"], **request["body"] | {"model": None, "stream": False})
        assert (result["custom_id"], result["error"]) == (request["custom_id"], None)
        assert result["response"]["body"]["choices"] == expected["choices"]


async def test_it_embeds_and_classifies_as_the_server_does(serve, tmp_path):
    models = {
        "/v1/embeddings": pooling.build("bert", tmp_path / "a"),
        "/v1/classify": build_classifier("one of three", tmp_path / "b"),
    }
    for url, model in models.items():
        (result,) = await run(model, model, [line(0, url, input=["roses", "the city"])])
        with Engine.from_pretrained(model) as engine:
            expected = await (await serve(engine)).post(url, input=["roses", "the city"])
            assert result["response"]["body"]["data"] == expected["data"]
            if "classify" in url:
                probabilities = engine.classify(["the city"])[0]
                label = ["red", "green", "blue"][probabilities.argmax()]
                assert expected["data"][1] == {
                    "index": 1,
                    "label": label,
                    "probs": probabilities.tolist(),
                    "num_classes": 3,
                }


def test_it_resumes_after_kill_9_with_no_line_lost_or_repeated(tiny_llama, tmp_path, capsys):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(line, range(1000))))
    with subprocess.Popen([sys.executable, "-m", "cism_server", *arguments(tiny_llama, tmp_path)]) as child:
        while child.poll() is None and not (output.exists() and output.stat().st_size > 5000):
            time.sleep(0.002)
        child.kill()
    earlier = output.read_bytes()[:-20]
    output.write_bytes(earlier)  # as if it had died inside a write
    assert 0 < earlier.count(b"\n") < 990 and main(arguments(tiny_llama, tmp_path)) == 0
    assert [each["custom_id"] for each in results(tmp_path)] == [f"n{number}" for number in range(1000)]
    assert output.read_bytes().startswith(earlier.rpartition(b"\n")[0])

    whole = output.read_bytes()
    source.write_text(source.read_text().replace("ticket 3", "other", 1))
    assert main(arguments(tiny_llama, tmp_path)) == 1 and "Line 4 of" in capsys.readouterr().err
    assert main([*arguments(tiny_llama, tmp_path), "-o", str(source)]) == 1
    assert output.read_bytes() == whole and source.read_text().count("\n") == 999


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (line(0).encode("utf-16"), "is not UTF-8"),
        (f"[\n  {line(0)}\n]".encode(), "is a JSON array"),
        (f"{line(0)}\r{line(1)}".encode(), "end in CR alone"),
    ],
)
def test_a_file_of_another_form_is_refused_whole(tiny_llama, tmp_path, capsys, data, cause):
    (tmp_path / "in.jsonl").write_bytes(data)
    assert main(arguments(tiny_llama, tmp_path)) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "out.jsonl").exists()
