import pytest
from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from openai import AsyncOpenAI
from pydantic import BaseModel

set_tracing_disabled(True)


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(params=[OpenAIChatCompletionsModel, OpenAIResponsesModel])
async def make_agent(granite_url, request):
    async with AsyncOpenAI(base_url=granite_url, api_key="unused") as client:
        model, settings = request.param("granite", client), ModelSettings(max_tokens=60)
        yield lambda **fields: Agent(name="helper", model=model, model_settings=settings, **fields)


@pytest.mark.parametrize("streamed", [False, True])
async def test_an_agent_calls_its_tool_and_answers(make_agent, streamed):
    asked = []

    @function_tool
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        return "17 degrees and cloudy"

    agent, question = make_agent(tools=[get_weather]), "What is the weather in Oslo?"
    if streamed:
        result = Runner.run_streamed(agent, question)
        assert "run_item_stream_event" in [event.type async for event in result.stream_events()]
    else:
        result = await Runner.run(agent, question)
    assert asked == ["Oslo"]
    assert "17" in result.final_output


async def test_an_agent_gives_its_output_type(make_agent):
    agent = make_agent(instructions="Extract the person as JSON.", output_type=Person)
    assert (await Runner.run(agent, "Ada is 36 years old.")).final_output == Person(name="Ada", age=36)
