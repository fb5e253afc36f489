import pytest

from cism_core import ParameterError, RequestError, UnsupportedError
from cism_core.text.messages import normalise_message


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": arguments}}],
    }


def test_parts_are_joined_and_the_name_is_kept():
    parts = [{"type": "text", "text": "a"}, {"type": "refusal", "refusal": "b"}]
    stated = {"role": "user", "name": "Ada", "content": parts, "tool_calls": None}
    assert normalise_message(stated, 0) == {"role": "user", "name": "Ada", "content": "ab"}
    assert stated["content"] is parts


@pytest.mark.parametrize(
    ("arguments", "meaning"),
    [(' {"a": "\\u00fc"} ', {"a": "ü"}), ({"a": 1}, {"a": 1}), ("", {}), (None, {})],
)
def test_arguments_become_an_object(arguments, meaning):
    (call,) = normalise_message(calling(arguments), 0)["tool_calls"]
    assert call == {"id": "a", "type": "function", "function": {"name": "f", "arguments": meaning}}


@pytest.mark.parametrize(
    ("arguments", "meaning"),
    [("null", None), ('{"city": "Os', '{"city": "Os'), ("[1]", [1]), ([1], [1]), ("0", 0), ('"a"', "a")],
)
def test_arguments_that_are_no_object_are_kept_and_reported(arguments, meaning):
    wrapped = []
    (call,) = normalise_message(calling(arguments), 2, wrapped)["tool_calls"]
    assert call["function"]["arguments"] == ({} if meaning is None else {"raw_arguments": meaning})
    assert wrapped == ([] if meaning is None else ["messages[2].tool_calls[0].function.arguments"])


def test_thoughts_get_the_names_that_templates_read():
    message = normalise_message({"role": "assistant", "reasoning_content": "", "reasoning": "hm"}, 0)
    assert message["reasoning_content"] == message["thinking"] == "hm"
    assert "reasoning_content" not in normalise_message({"role": "assistant", "reasoning_content": ""}, 0)


@pytest.mark.parametrize(
    ("message", "kind", "param"),
    [
        ({"role": "user", "content": [{"type": "image_url"}]}, UnsupportedError, "messages[3].content"),
        ({"role": "user", "content": [{"type": "text"}]}, ParameterError, "messages[3].content"),
        (calling("[" * 500), RequestError, "messages[3].tool_calls[0].function.arguments"),
    ],
)
def test_a_refusal_names_its_place(message, kind, param):
    with pytest.raises(kind) as raised:
        normalise_message(message, 3)
    assert raised.value.param == param
