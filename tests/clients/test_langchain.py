import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


@tool
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"17 degrees and cloudy in {city}"


class Person(BaseModel):
    """A person."""

    name: str
    age: int


@pytest.fixture(params=["chat", "responses"])
def model(granite_url, request):
    responses = request.param == "responses"
    return ChatOpenAI(
        model="granite",
        base_url=granite_url,
        api_key="unused",
        max_tokens=60,
        profile={"max_input_tokens": 32_768},
        use_responses_api=responses,
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip(model, streamed):
    def ask(messages):
        bound = model.bind_tools([get_weather])
        if not streamed:
            return bound.invoke(messages)
        first, *rest = bound.stream(messages)
        return sum(rest, first)

    messages = [HumanMessage("What is the weather in Oslo?")]
    reply = ask(messages)
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Oslo"})
    assert "17" in ask([*messages, reply, get_weather.invoke(call)]).text


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(model, method):
    person = model.with_structured_output(Person, method=method).invoke(
        "Extract the person: Ada is 36 years old."
    )
    assert person == Person(name="Ada", age=36)
