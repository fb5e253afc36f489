from tests.server.harness import CHAT, CLOCK, HELLO, RESPONSES, deltas, joined, tool

CALC = tool("calc", expression={"enum": ["6 * 7"]})
FORCED = {"tools": [CALC], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 70}


async def test_without_the_option_calc_is_the_clients(client):
    reply = await client.post(CHAT, **FORCED)
    assert reply["choices"][0]["finish_reason"] == "tool_calls"
    assert "cism_tool_calls" not in reply


async def test_the_server_goes_on_as_a_client_would_have(serve):
    client = await serve(server_tools="calc")
    plain = await serve(client.engine)
    first = await plain.post(CHAT, **FORCED)
    history = [*HELLO, first["choices"][0]["message"], {"role": "tool", "content": "42"}]
    left = 70 - first["usage"]["completion_tokens"]
    second = await plain.post(CHAT, tools=[CALC], messages=history, max_tokens=left)

    reply, chunks = await client.post(CHAT, **FORCED), await client.stream(CHAT, **FORCED)
    assert reply["choices"] == second["choices"]
    assert reply["usage"]["total_tokens"] == first["usage"]["total_tokens"] + second["usage"]["total_tokens"]
    assert joined(chunks) == reply["choices"][0]["message"]["content"]
    assert not any("tool_calls" in delta for delta in deltas(chunks))
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)

    flat = FORCED | {"tools": [{"type": "function", **CALC["function"]}], "max_output_tokens": 70}
    for last in (reply, chunks[-1], await client.post(RESPONSES, **flat)):
        (call,) = last["cism_tool_calls"]
        assert (call["name"], call["arguments"], call["result"]) == ("calc", '{"expression": "6 * 7"}', "42")


async def test_a_continued_message_is_closed_once_its_call_has_run(serve):
    client = await serve(server_tools="calc")
    plain = await serve(client.engine)
    begun = {"role": "assistant", "content": "hello"}
    fields = FORCED | {"messages": [*HELLO, begun], "continue_final_message": True}
    first = await plain.post(CHAT, **fields)
    history = [*HELLO, first["choices"][0]["message"] | begun, {"role": "tool", "content": "42"}]
    left = 70 - first["usage"]["completion_tokens"]
    second = await plain.post(CHAT, tools=[CALC], messages=history, max_tokens=left)
    assert (await client.post(CHAT, **fields))["choices"] == second["choices"]


async def test_each_choice_has_four_rounds_at_most(serve):
    client = await serve(server_tools=["calc"])
    eager = {client.engine.tokenizer.added_ids["<tool_call>"]: 100}
    reply = await client.post(CHAT, logit_bias=eager, n=2, **FORCED | {"max_tokens": 1000})
    assert [call["choice"] for call in reply["cism_tool_calls"]] == [0] * 4 + [1] * 4
    assert [len(choice["message"]["tool_calls"]) for choice in reply["choices"]] == [1, 1]


async def test_a_result_with_no_room_left_ends_in_length(serve, client):
    context = (await client.post(CHAT, **FORCED))["usage"]["total_tokens"] + 2
    client = await serve(server_tools="calc", context_length=context)
    reply = await client.post(CHAT, **FORCED)
    assert (reply["choices"][0]["finish_reason"], len(reply["cism_tool_calls"])) == ("length", 1)


async def test_other_tools_stay_the_clients(serve):
    client = await serve(server_tools="calc")
    fields = {"tools": [CALC, CLOCK], "tool_choice": "required", "min_tokens": 300, "max_tokens": 600}
    reply = await client.post(CHAT, temperature=2, seed=1, **fields)
    assert {call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]} == {"clock"}
    assert {call["result"] for call in reply["cism_tool_calls"]} == {"42"}

    namesake = tool("calc", formula={"enum": ["1"]})
    assert (await client.choice(CHAT, **FORCED | {"tools": [namesake]}))["finish_reason"] == "tool_calls"
