import json

import numpy as np
import pytest

from tests.server.harness import BATCH, CHAT, CLOCK, HELLO, RESPONSES, TEXT, says

ROUTES = [CHAT, TEXT, BATCH, RESPONSES]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"const": 1}},
    "required": ["a"],
    "additionalProperties": False,
}
PREFILLED = [*HELLO, {"role": "assistant", "content": "roses are"}]


@pytest.mark.parametrize("path", ROUTES)
async def test_a_field_that_we_lack_is_reported_unless_it_is_neutral(client, path):
    neutral = {
        "typical_p": 1.0,
        "mirostat": 0,
        "bad_words": [],
        "top_n_sigma": 0,
        "grammar": "",
        "lora": None,
    }
    assert "cism_warnings" not in await client.post(path, **neutral, mirostat_tau=5, user="someone")

    lacking = {"typical_p": 0.5, "bad_words": ["a"], "skip_special_tokens": False}
    warnings = (await client.post(path, **lacking))["cism_warnings"]
    assert sorted(warning.split("`")[1] for warning in warnings) == sorted(lacking)
    for usage in (False, True):
        *earlier, last = await client.stream(path, **lacking, stream_options={"include_usage": usage})
        assert last.get("response", last)["cism_warnings"] == warnings
        assert "cism_warnings" not in json.dumps(earlier)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"guided_choice": ["blue"]}, "blue"),
        ({"guided_regex": "b{3}"}, "bbb"),
        ({"guided_grammar": 'start: "red"'}, "red"),
        ({"grammar": 'root ::= "red"'}, "red"),
        ({"guided_json": SCHEMA}, '{"a":1}'),
        ({"guided_json": json.dumps(SCHEMA), "response_format": {"type": "json_object"}}, '{"a":1}'),
        ({"json_schema": SCHEMA}, '{"a":1}'),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, '{"a":1}'),
    ],
)
async def test_other_names_for_a_structure_are_honoured(client, fields, text):
    choice = await client.choice(CHAT, max_tokens=100, **fields)
    assert "".join(choice["message"]["content"].split()) == text


async def test_other_names_for_the_limit_and_the_penalty_are_honoured(client):
    ours = await client.choice(TEXT, max_tokens=20, repetition_penalty=0.1, ignore_eos=True)
    assert (
        await client.choice(TEXT, max_tokens=None, n_predict=20, repeat_penalty=0.1, ignore_eos=True) == ours
    )
    assert await client.choice(TEXT, max_tokens=20, n_predict=-1, ignore_eos=True) != ours


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n_predict": 9}, "n_predict"),
        ({"repeat_penalty": 2, "repetition_penalty": 3}, "repeat_penalty"),
        ({"repeat_penalty": -1}, "repeat_penalty"),
        ({"guided_regex": "a", "grammar": 'root ::= "a"'}, "grammar"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"prompt_logprobs": -1}, "prompt_logprobs"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        (
            {
                "messages": [{"role": "assistant", "content": "{"}],
                "continue_final_message": True,
                "json_schema": SCHEMA,
            },
            "continue_final_message",
        ),
        *(({"seed": value}, "seed") for value in (7.5, "7", True)),
        ({"seed": 7.0, "stop_token_ids": [1.0, 2.5]}, "stop_token_ids[1]"),
    ],
)
async def test_a_refusal_names_the_field_that_was_sent(client, fields, param):
    assert (await client.refusal(CHAT, **fields))["param"] == param


async def test_a_whole_number_may_be_written_as_a_float(client):
    fields = {
        "prompt": [[65, 66]],
        "seed": 7,
        "n": 2,
        "max_tokens": 5,
        "logprobs": 1,
        "priority": 2,
        "top_k": 40,
    }
    floats = json.loads(json.dumps(fields), parse_int=float)
    assert (await client.post(TEXT, **floats))["choices"] == (await client.post(TEXT, **fields))["choices"]
    assert await client.post("/v1/detokenize", tokens=[65.0]) == {"text": "A"}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": 1.0}}}]
    assert '"default": 1.0' in await client.prompt_text(tools=tools, seed=7.0)


async def test_prompt_logprobs_are_those_of_the_logits(client):
    reply = await client.post(CHAT, prompt_logprobs=2, return_token_ids=True)
    ids, (first, *scores) = reply["prompt_token_ids"], reply["prompt_logprobs"]
    choice = await client.choice(TEXT, prompt=ids, prompt_logprobs=2, echo=True, logprobs=0)
    assert first is None and choice["prompt_logprobs"] == reply["prompt_logprobs"]
    assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} == {1}
    assert (await client.stream(CHAT, prompt_logprobs=2))[0]["prompt_logprobs"] == reply["prompt_logprobs"]

    rows = client.engine.logits(ids, all_positions=True)[:-1].astype(np.float64)
    for token, row, score in zip(ids[1:], rows, scores, strict=True):
        ranks = {int(best): rank for rank, best in enumerate(np.argsort(-row, kind="stable"), 1)}
        shown = {other: rank for other, rank in ranks.items() if rank <= 2 or other == token}
        assert {int(key): entry["rank"] for key, entry in score.items()} == shown
        assert score[str(token)]["logprob"] == pytest.approx(row[token] - np.logaddexp.reduce(row), abs=1e-3)


async def test_prompt_logprobs_count_towards_the_size_of_a_reply(client):
    error = await client.refusal(TEXT, prompt=[65] * 3000, prompt_logprobs=20, n=16)
    assert "64 MiB" in error["message"]


async def test_a_continued_message_goes_on_as_the_completion_of_its_prompt_does(client):
    fields = {"messages": PREFILLED, "continue_final_message": True}
    prompt = await client.prompt_text(**fields)
    assert prompt.endswith("assistant\nroses are")
    expected = await client.choice(TEXT, prompt=prompt)
    assert (await client.choice(CHAT, **fields))["message"]["content"] == expected["text"]
    assert (await client.choice(CHAT, **fields, **says(" red")))["message"]["content"] == " red"
    assert (await client.prompt_text(add_generation_prompt=False)).endswith("hello world<|im_end|>\n")


async def test_documents_and_names_reach_the_template(client):
    assert "`documents`" in (await client.post(CHAT, documents=[{"text": "a"}]))["cism_warnings"][0]
    client.engine.configure(chat_template="{{ messages[0].name }} {{ documents[0].text if documents }}")
    named = [HELLO[0] | {"name": "Ada"}]
    assert await client.prompt_text(messages=named, documents=[{"text": "lake"}]) == "Ada lake"
    usage = (await client.post(RESPONSES, input=named))["usage"]
    assert usage["input_tokens"] == len(client.engine.encode("Ada "))


@pytest.mark.parametrize(("arguments", "warned"), [('{"zone": "UT', True), ("[1]", True), ("null", False)])
async def test_history_may_hold_a_call_whose_arguments_are_no_object(client, arguments, warned):
    call = {"name": "clock", "arguments": arguments}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [{"function": call}]}, *HELLO]
    chat = await client.post(CHAT, messages=messages, tools=[CLOCK])
    response = await client.post(RESPONSES, input=[*HELLO, {"type": "function_call", **call}, *HELLO])
    assert ("cism_warnings" in chat) == ("cism_warnings" in response) == warned
