"""Ollama's own client, and LangChain's, with only the address changed."""

import base64
import io

import ollama
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from PIL import Image
from pydantic import BaseModel

SHORT = {"num_predict": 60}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = "What is the weather in Oslo?"
PERSON = "Extract the person: Ada is 36 years old."


def get_weather(city: str) -> str:
    """Get the current weather in a city.

    Args:
        city: The city's name.
    """
    return f"17 degrees and cloudy in {city}"


class Person(BaseModel):
    """A person."""

    name: str
    age: int


@pytest.fixture
def host(granite_url):
    return granite_url.removesuffix("/v1")


def test_it_lists_and_shows(host):
    client = ollama.Client(host)
    assert [model.model for model in client.list().models] == [
        f"{it}:latest" for it in ("granite", "embedder", "reranker")
    ]
    assert client.ps().models[0].context_length == 32_768
    shown = client.show("granite:latest")
    assert {"completion", "tools"} <= set(shown.capabilities) and shown.details.parameter_size == "352M"
    with pytest.raises(ollama.ResponseError, match="not found") as raised:
        client.chat("absent", QUESTION)
    assert raised.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="cism prepare"):
        client.pull("llama3")


def test_it_chats_and_streams(host):
    client = ollama.Client(host)
    whole, parts = (
        client.chat("granite", QUESTION, options=SHORT),
        list(client.chat("granite", QUESTION, stream=True)),
    )
    assert "Paris" in whole.message.content == "".join(part.message.content for part in parts)
    assert (parts[-1].done_reason, parts[-1].eval_count) == ("stop", whole.eval_count)
    assert client.generate("granite", QUESTION[0]["content"]).response == whole.message.content
    assert "Paris" in OllamaLLM(model="granite", base_url=host).invoke(QUESTION[0]["content"])
    chat = ChatOllama(model="granite", base_url=host, validate_model_on_init=True)
    assert "".join(part.text for part in chat.stream(QUESTION)) == whole.message.content


def test_it_calls_tools(host):
    client, messages = ollama.Client(host), [{"role": "user", "content": WEATHER}]
    reply = client.chat("granite", messages, tools=[get_weather], options=SHORT).message
    (call,) = reply.tool_calls
    result = {
        "role": "tool",
        "tool_name": call.function.name,
        "content": get_weather(**call.function.arguments),
    }
    assert "17" in client.chat("granite", [*messages, reply, result], tools=[get_weather]).message.content

    weather = tool(get_weather)
    chat = ChatOllama(model="granite", base_url=host, **SHORT).bind_tools([weather])
    reply = chat.invoke(messages)
    assert [call["args"] for call in reply.tool_calls] == [{"city": "Oslo"}]
    assert "17" in chat.invoke([*messages, reply, weather.invoke(reply.tool_calls[0])]).text


def test_it_fills_a_schema(host):
    reply = ollama.Client(host).generate("granite", PERSON, format=Person.model_json_schema())
    person = ChatOllama(model="granite", base_url=host).with_structured_output(Person).invoke(PERSON)
    assert Person.model_validate_json(reply.response) == person == Person(name="Ada", age=36)


def test_it_embeds(host):
    texts = ["a small dog", "a puppy", "interest rates"]
    dog, puppy, rates = vectors = ollama.Client(host).embed("embedder", texts).embeddings
    assert (
        sum(a * b for a, b in zip(dog, puppy, strict=True))
        > 0.5
        > sum(a * b for a, b in zip(dog, rates, strict=True))
    )
    assert OllamaEmbeddings(model="embedder", base_url=host).embed_documents(texts) == vectors
    assert ollama.Client(host).embeddings("embedder", texts[0]).embedding == dog


def test_it_sees(start_server):
    host = start_server("HuggingFaceTB/SmolVLM-256M-Instruct", "--served-name", "eyes").removesuffix("/v1")
    Image.new("RGB", (512, 64), "red").save(file := io.BytesIO(), "PNG")
    question = {"role": "user", "content": "What colour is this?", "images": [file.getvalue()]}
    reply = ollama.Client(host).chat("eyes", [question], options=SHORT).message.content
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    message = HumanMessage(
        [{"type": "image_url", "image_url": url}, {"type": "text", "text": question["content"]}]
    )
    assert (
        "red" in reply.lower()
        and "red" in ChatOllama(model="eyes", base_url=host, **SHORT).invoke([message]).text.lower()
    )
