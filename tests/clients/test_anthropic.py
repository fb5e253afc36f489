"""The `anthropic` package, which checks every reply and event against its types."""

import anthropic
import pytest
from pydantic import BaseModel

WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
# Granite's own template has no thoughts, though its tokenizer has their tags.
THINKING_TEMPLATE = """
{%- for message in messages %}
    {{- '<|start_of_role|>' + message.role + '<|end_of_role|>' + message.content + '<|end_of_text|>\n' }}
{%- endfor %}
{{- '<|start_of_role|>assistant<|end_of_role|>' + ('<think>\n' if enable_thinking else '') }}
"""


class Person(BaseModel):
    name: str
    age: int


def connect(url, key="unused"):
    return anthropic.Anthropic(
        base_url=url.removesuffix("/v1"), api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def client(granite_url):
    with connect(granite_url) as client:
        yield client


@pytest.fixture(scope="module")
def thinker_url(start_server, tmp_path_factory):
    template = tmp_path_factory.mktemp("thinker") / "template.jinja"
    template.write_text(THINKING_TEMPLATE)
    options = ("--served-name", "thinker", "--chat-template", template, "--api-key", "sesame")
    return start_server("ibm-granite/granite-4.0-350m", *options)


@pytest.fixture(params=["whole", "streamed", "beta"])
def ask(request):
    def ask(client, **fields):
        messages = client.beta.messages if request.param == "beta" else client.messages
        if request.param == "whole":
            return messages.create(**fields)
        with messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_a_tool_loop(client, ask):
    fields = {"model": "granite", "tools": [WEATHER], "max_tokens": 60}
    first = ask(client, messages=[QUESTION], **fields)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "17 degrees and cloudy"}
    history = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    second = ask(client, messages=history, **fields)
    assert second.stop_reason == "end_turn"
    assert "17" in second.content[0].text
    assert second.usage.cache_read_input_tokens > 100
    counted = client.messages.count_tokens(model="granite", tools=[WEATHER], messages=history)
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_a_prefill_goes_on_to_a_stop_sequence(client, ask):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    message = ask(client, model="granite", messages=messages, max_tokens=30, stop_sequences=["6"])
    assert (message.content[0].text, message.stop_sequence) == (" 4, 5, ", "6")


def test_parse_fills_a_model(client):
    messages = [{"role": "user", "content": "Extract as JSON: Ada is 36."}]
    message = client.messages.parse(model="granite", messages=messages, max_tokens=40, output_format=Person)
    assert message.parsed_output == Person(name="Ada", age=36)


def test_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["granite", "embedder", "reranker"]
    assert client.models.retrieve("embedder").max_input_tokens == 256
    with pytest.raises(anthropic.NotFoundError):
        client.models.retrieve("absent")


def test_errors_have_their_types(thinker_url):
    fields = {"model": "thinker", "messages": [QUESTION], "max_tokens": 1}
    with connect(thinker_url, "wrong") as client, pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.create(**fields)
    assert (
        anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == "authentication_error"
    )


def test_thinking_keeps_to_its_budget_and_can_be_sent_back(thinker_url, ask):
    fields = {"model": "thinker", "max_tokens": 24, "thinking": {"type": "enabled", "budget_tokens": 8}}
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    with connect(thinker_url, "sesame") as client:
        first = ask(client, messages=messages, extra_body={"min_tokens": 24}, **fields)
        assert [block.type for block in first.content] == ["thinking", "text"]
        assert first.usage.output_tokens_details.thinking_tokens == 8 + 2  # and a line break and the tag
        messages += [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": "And at dusk?"},
        ]
        assert ask(client, messages=messages, **fields).content[0].thinking
