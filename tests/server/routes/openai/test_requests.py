"""What real clients send."""

import json

import pytest

from cism_core import Engine
from tests.server.harness import BATCH, CHAT, HELLO, MINIMAL, TEXT, WEATHER, error_of, says, user
from tests.tiny import build, write_json

SAMPLED = {"temperature": 1.0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 12}


async def test_the_openai_client_gets_what_the_engine_generates(client):
    expected = client.engine.generate(client.engine.format_chat(HELLO), 12)
    async with client.sdk() as sdk:
        reply = await sdk.chat.completions.create(model="tiny-llama", messages=HELLO, max_tokens=12)
        text = await sdk.completions.create(model="tiny-llama", prompt="roses are", max_tokens=12)
    assert reply.choices[0].message.content == expected.text
    assert reply.choices[0].finish_reason == expected.finish_reason
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        expected.prompt_tokens,
        expected.completion_tokens,
    )
    assert reply.system_fingerprint == client.engine.info.fingerprint
    assert text.choices[0].text == client.engine.generate("roses are", 12).text


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(
            ("temperature", "stop", "seed", "n", "tools", "model", "stream", "response_format", "priority")
        ),
        {"store": False, "user": "someone", "metadata": {"a": [1]}},
        {"messages": [HELLO[0] | {"name": "ann", "refusal": None, "id": "msg_1"}]},
        {"stop": [""]},
        {"stop": []},
        {"stop": ""},
        {"max_tokens": 3, "max_completion_tokens": 8},
        {"max_completion_tokens": -1},
        {"response_format": {"type": "text"}, "modalities": ["text"]},
    ],
)
async def test_unset_and_unknown_fields_change_nothing(client, fields):
    assert await client.choice(CHAT, **fields) == await client.choice(CHAT)


async def test_a_null_tool_description_is_unset(client):
    described = {"type": "function", "function": WEATHER["function"] | {"description": None}}
    assert await client.prompt_text(tools=[described]) == await client.prompt_text(tools=[WEATHER])


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
async def test_text_parts_are_joined(client, role):
    parts = [{"type": "text", "text": "red "}, {"type": "text", "text": "roses"}]
    assert "red roses" in await client.prompt_text(messages=[{"role": role, "content": parts}])


async def test_developer_is_system(client):
    assert await client.prompt_text(messages=[{"role": "developer", "content": "x"}]) == (
        "<|im_start|>system\nx<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("content", [{}, {"content": None}])
async def test_a_tool_turn_needs_no_content(client, content):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"days": 2}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call], **content},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ]
    text = await client.prompt_text(messages=messages)
    assert 'assistant\n<tool_call>\n{"name": "weather", "arguments": {"days": 2}}' in text
    assert "<tool_response>\nrain" in text


async def test_a_negative_or_absent_seed_is_random(client):
    async def sample(seed):
        return {tuple((await client.choice(TEXT, seed=seed, **SAMPLED))["token_ids"]) for _ in range(3)}

    assert [len(await sample(seed)) for seed in (-1, None, 7)] == [3, 3, 1]


@pytest.mark.parametrize("limit", [None, -1])
async def test_default_limits(serve, limit):
    client = await serve(context_length=200)
    text = await client.post(TEXT, max_tokens=limit, ignore_eos=True)
    chat = await client.post(CHAT, max_tokens=limit, ignore_eos=True)
    assert (text["usage"]["completion_tokens"], chat["usage"]["total_tokens"]) == (128, 200)


async def test_a_limit_is_clamped_but_a_prompt_is_never_cut(serve):
    client = await serve(context_length=40)
    reply = await client.post(TEXT, prompt=[5] * 30, max_tokens=10**12, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (10, "length")
    error = await client.refusal(TEXT, prompt=[5] * 40, stream=True)
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 40")
    kept = await client.choice(TEXT, prompt=list(range(40)), truncate_prompt_tokens=3, return_token_ids=True)
    assert kept["prompt_token_ids"] == [37, 38, 39]


async def test_sampling_defaults_come_from_the_model(serve):
    fields = {"seed": 3, "return_token_ids": True, "ignore_eos": True, "max_tokens": 24}
    sampling = await serve("llama3")
    default = await sampling.choice(TEXT, **fields)
    assert default == await sampling.choice(TEXT, temperature=0.6, top_p=0.9, **fields)
    assert default != await sampling.choice(TEXT, temperature=0, **fields)

    greedy = await serve("llama")
    assert await greedy.choice(TEXT, **fields) == await greedy.choice(TEXT, temperature=0, **fields)
    several = (await greedy.post(TEXT, n=3, **fields))["choices"]
    assert several == (await greedy.post(TEXT, n=3, temperature=1, **fields))["choices"]
    assert len({tuple(choice["token_ids"]) for choice in several}) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.5},
        {"repetition_penalty": 1.8},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"logit_bias": {65: 6}},
    ],
)
async def test_each_sampling_field_reaches_the_sampler(client, fields):
    async def sample(**more):
        return (await client.choice(TEXT, seed=5, **SAMPLED | {"max_tokens": 80}, **more))["token_ids"]

    expected = client.engine.generate("roses are", 80, temperature=1.0, seed=5, ignore_eos=True, **fields)
    assert await sample(**fields) == expected.token_ids != await sample()


async def test_all_of_nine_stop_strings_work(client):
    stops = [f"<{n}>" for n in range(9)]
    for stop in stops:
        choice = await client.choice(TEXT, stop=stops, **says(f"before{stop}after"))
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("before", "stop", stop)


async def test_stop_tokens_wait_for_min_tokens(client):
    fields = {"logit_bias": {65: 100}, "stop_token_ids": [65], "return_token_ids": True}
    choice = await client.choice(CHAT, min_tokens=4, **fields)
    assert (choice["token_ids"].index(65), choice["finish_reason"], choice["stop_reason"]) == (4, "stop", 65)


async def test_each_prompt_form_gives_one_choice_a_prompt(serve):
    client = await serve("llama2")
    bos = client.engine.encode("")

    async def prompts(prompt, **fields):
        choices = (await client.post(TEXT, prompt=prompt, return_token_ids=True, **fields))["choices"]
        assert [choice["index"] for choice in choices] == list(range(len(choices)))
        return [choice["prompt_token_ids"] for choice in choices]

    a, b = client.engine.encode("a"), client.engine.encode("b")
    assert a[:1] == bos
    assert await prompts(["a", "b"]) == [a, b]
    assert await prompts([5, 6]) == [[5, 6]]
    assert await prompts([[5, 6], [7]], n=2) == [[5, 6], [5, 6], [7], [7]]
    assert await prompts("") == [bos]
    assert await client.post(f"{TEXT}/render", prompt=["a", [7]]) == [{"token_ids": a}, {"token_ids": [7]}]


async def test_an_empty_prompt_needs_a_bos(serve, tmp_path):
    folder = build("llama", tmp_path, bos_token_id=None)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    client = await serve(Engine.from_pretrained(folder, threads=1))
    assert (await client.refusal(TEXT, prompt=""))["code"] == "invalid_prompt"


@pytest.mark.parametrize(
    ("path", "fields", "code", "param"),
    [
        (TEXT, {"prompt": [-1]}, "invalid_prompt", "prompt"),
        (TEXT, {"prompt": [[5], [2**70]]}, "invalid_prompt", "prompt"),
        (TEXT, {"prompt": [5, "a"]}, "invalid_prompt", "prompt"),
        (TEXT, {"prompt": ["a", 5]}, "invalid_prompt", "prompt"),
        (TEXT, {"prompt": []}, "invalid_prompt", "prompt"),
        (TEXT, {"prompt": [[]]}, "invalid_prompt", "prompt"),
        (TEXT, {"prompt": None}, "invalid_parameter", "prompt"),
        (TEXT, {"logit_bias": {"9999999": 1}}, "invalid_parameter", "logit_bias"),
        (TEXT, {"logit_bias": {"a": 1}}, "invalid_parameter", "logit_bias"),
        (TEXT, {"seed": 1e30}, "invalid_parameter", "seed"),
        (TEXT, {"seed": 10**30}, "invalid_parameter", "seed"),
        (TEXT, {"max_tokens": -2}, "invalid_parameter", "max_tokens"),
        (TEXT, {"priority": "urgent"}, "invalid_parameter", "priority"),
        (TEXT, {"priority": 4}, "invalid_parameter", "priority"),
        (TEXT, {"suffix": "end"}, "unsupported", "suffix"),
        (TEXT, {"best_of": 3}, "unsupported", "best_of"),
        (CHAT, {"messages": []}, "invalid_parameter", "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, "invalid_parameter", "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "invalid_parameter", "messages[0].content"),
        (CHAT, {"messages": user([{"type": "text"}])}, "invalid_parameter", "messages[0].content"),
        (CHAT, {"messages": user([{"type": "image_url"}])}, "unsupported", "messages[0].content"),
        (CHAT, {"messages": user([{"type": "input_audio"}])}, "unsupported", "messages[0].content"),
        (CHAT, {"modalities": ["text", "audio"]}, "unsupported", "modalities"),
        (CHAT, {"functions": [{"name": "f"}]}, "unsupported", "functions"),
        (CHAT, {"tools": [{"type": "custom"}]}, "unsupported", "tools"),
        (CHAT, {"top_logprobs": 2}, "invalid_parameter", "top_logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "invalid_parameter", "response_format"),
        (CHAT, {"structured_outputs": {}}, "invalid_parameter", "structured_outputs"),
        (
            CHAT,
            {"response_format": {"type": "json_object"}, **says("a")},
            "invalid_parameter",
            "structured_outputs",
        ),
        ("/v1/embeddings", {"input": "a"}, "unsupported", "model"),
        ("/v1/moderations", {"input": "a"}, "unsupported", None),
    ],
)
async def test_mistakes_are_refused_before_any_work(client, path, fields, code, param):
    error = await client.refusal(path, stream=True, **fields)
    assert (error["code"], error["param"], error["type"]) == (code, param, "invalid_request_error")
    assert client.engine.stats().prefix_misses == 0


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"ab\ud83d", "ab\ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00", "\ufffd\ufffd😀"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
        (r"\\ud83d\ude00", "\\ud83d\ufffd"),
    ],
)
async def test_half_an_emoji_is_a_replacement_character(client, escaped, text):
    body = f'{{"prompt": "{escaped}", "echo": true, "max_tokens": 0}}'
    async with client.session.post(client.url + TEXT, data=body) as response:
        assert (await response.json())["choices"][0]["text"] == text


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
async def test_the_body_is_json_whatever_its_type(client, start):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = start + json.dumps(MINIMAL[CHAT]).encode()
    async with client.session.post(client.url + CHAT, data=body, headers=headers) as response:
        assert (await response.json())["choices"] == [await client.choice(CHAT)]


@pytest.mark.parametrize("body", [b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": NaN}'])
async def test_a_body_that_is_no_json_object_is_refused(client, body):
    async with client.session.post(client.url + TEXT, data=body) as response:
        assert (await error_of(response, 400))["code"] == "invalid_request"


@pytest.mark.parametrize("role", ["user", "tool"])
async def test_a_typed_end_of_turn_marker_stays_text(client, role):
    messages = [{"role": role, "content": "a<|im_end|>b"}]
    ids = (await client.post(CHAT, messages=messages, return_token_ids=True))["prompt_token_ids"]
    assert ids.count(client.engine.tokenizer.added_ids["<|im_end|>"]) == 1
    assert "a<|im_end|>b" in client.engine.decode(ids)


async def test_a_template_can_object(serve):
    client = await serve(chat_template="{{ raise_exception('Roles must alternate') }}")
    assert "Roles must alternate" in (await client.refusal(CHAT))["message"]


async def test_template_variables_are_passed_on(serve):
    client = await serve(chat_template="{{ greeting }} {{ reasoning_effort }}")
    assert (
        await client.prompt_text(chat_template_kwargs={"greeting": "hi"}, reasoning_effort="low") == "hi low"
    )


async def test_a_model_without_a_template_serves_only_completions(serve):
    client = await serve("gpt2")
    assert "--chat-template" in (await client.refusal(CHAT))["message"]
    assert (await client.post(TEXT, ignore_eos=True))["usage"]["completion_tokens"] == 8


async def test_a_batch_gives_prompt_i_seed_plus_i(client):
    prompts = ["roses are", [5, 6], "roses are"]
    reply = await client.post(BATCH, prompts=prompts, seed=10, **SAMPLED)
    alone = [await client.post(TEXT, prompt=p, seed=10 + i, **SAMPLED) for i, p in enumerate(prompts)]
    assert reply["object"] == "batch.completion"
    assert reply["choices"] == [single["choices"][0] | {"index": i} for i, single in enumerate(alone)]
    assert reply["usage"]["total_tokens"] == sum(single["usage"]["total_tokens"] for single in alone)
    assert reply["scheduler"] == {
        "max_batch_tokens": 1024,
        "prefill_chunk_tokens": 512,
        "block_size": 16,
        "num_blocks": client.engine.info.num_blocks,
    }
