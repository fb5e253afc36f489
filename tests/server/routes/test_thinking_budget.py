import pytest

from tests.server.harness import CHAT, MESSAGES, RESPONSES, joined

RAMBLING = {"logit_bias": {ord("X"): 100}}


async def test_each_route_has_its_way_to_set_it(serve):
    client = await serve("qwen3")
    for field in ("thinking_token_budget", "thinking_budget_tokens"):
        reply = await client.post(CHAT, **RAMBLING, **{field: 3})
        message = reply["choices"][0]["message"]
        assert (message["reasoning"], message["content"], "cism_warnings" in reply) == ("XXX", "XXX", False)
        assert (await client.refusal(CHAT, **{field: -2}))["param"] == field
    assert joined(await client.stream(CHAT, **RAMBLING, reasoning_effort="low"), "reasoning") == "XXXX"
    thoughts, _ = (await client.post(RESPONSES, **RAMBLING, reasoning={"effort": "minimal"}))["output"]
    assert thoughts["content"][0]["text"] == "XXXX"
    for fields, expected in (
        ({"thinking": {"type": "enabled", "budget_tokens": 2}}, "XX"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "XXXX"),
    ):
        thoughts, _ = (await client.post(MESSAGES, **RAMBLING, **fields))["content"]
        assert thoughts["thinking"] == expected


@pytest.mark.parametrize(("asked", "thoughts"), [(None, "X"), (2, "XX")])
async def test_the_servers_default_is_for_requests_that_set_none(serve, asked, thoughts):
    client = await serve("qwen3", thinking_budget=1)
    assert (await client.choice(CHAT, **RAMBLING, thinking_token_budget=asked))["message"][
        "reasoning"
    ] == thoughts


async def test_a_reply_that_is_all_thoughts_says_what_to_do(serve):
    client = await serve("qwen3", thinking_budget=1)
    reply = await client.post(CHAT, **RAMBLING, thinking_token_budget=-1)
    assert reply["choices"][0]["message"]["content"] == ""
    assert "thinking budget" in reply["cism_warnings"][0]
