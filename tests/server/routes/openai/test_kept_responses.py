"""Responses that later requests continue."""

from cism_server.requests import kept_responses
from tests.server.harness import RESPONSES, WEATHER, error_of, user

SAMPLED = {"seed": 1, "temperature": 1}


def text(response):
    return response["output"][0]["content"][0]["text"]


async def test_an_id_stands_for_the_conversation_that_a_client_would_send(client):
    first = await client.post(
        RESPONSES,
        instructions="Not carried over.",
        tools=[{"type": "function", **WEATHER["function"]}],
        tool_choice="required",
        max_output_tokens=200,
        parallel_tool_calls=False,
    )
    result = [{"type": "function_call_output", "call_id": first["output"][0]["call_id"], "output": "17"}]
    second = (await client.stream(RESPONSES, previous_response_id=first["id"], input=result, **SAMPLED))[-1][
        "response"
    ]
    history = [*user("hello world"), *first["output"], *result, *second["output"], *user("and")]
    references = [{"type": "item_reference", "id": item["id"]} if "id" in item else item for item in history]
    whole, continued, referring = [
        await client.post(RESPONSES, **fields, **SAMPLED)
        for fields in (
            {"input": history},
            {"previous_response_id": second["id"], "input": "and"},
            {"input": references},
        )
    ]
    assert text(whole) == text(continued) == text(referring)
    assert len({each["usage"]["input_tokens"] for each in (whole, continued, referring)}) == 1
    assert await client.get(f"{RESPONSES}/{second['id']}") == second and second["store"]


async def test_a_response_is_gone_if_unstored_deleted_or_another_keys(serve):
    client = await serve(api_key=["one", "two"])
    one, two = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))
    kept, unstored = (
        await client.post(RESPONSES, headers=one),
        await client.post(RESPONSES, headers=one, store=False),
    )
    for headers, response in ((one, unstored), (two, kept)):
        error = await client.refusal(RESPONSES, headers=headers, previous_response_id=response["id"])
        assert error["code"] == "previous_response_not_found" and "another replica" in error["message"]
        error = await client.refusal(
            RESPONSES, 404, headers=headers, input=[{"id": response["output"][0]["id"]}]
        )
        assert error["param"] == "input[0]"
    for headers, status in ((two, 404), (one, 200), (one, 404)):
        async with client.session.delete(
            f"{client.url}{RESPONSES}/{kept['id']}", headers=headers
        ) as response:
            assert response.status == status
    async with client.session.get(f"{client.url}{RESPONSES}/{kept['id']}", headers=one) as response:
        await error_of(response, 404)


def test_the_least_recently_used_leave_and_so_do_the_idle(monkeypatch):
    store = kept_responses.KeptResponses()
    for name in "abcde":
        store.put(name, kept_responses.Kept(bytes(15 << 20), (), {f"item {name}": b"{}"}))
        assert store.item("item a")
    assert [name for name in "abcde" if store.get(name)] == list("acde") and store.item("item b") is None
    monkeypatch.setattr(kept_responses, "IDLE_SECONDS", 0)
    assert store.get("e") is None
