"""Routes with their fields by JSON path, error codes, and metrics, all read over HTTP."""

import io
import json
import re

from aiohttp.test_utils import TestClient, TestServer
from prometheus_client.parser import text_string_to_metric_families

from cism_server import create_app

_KEY = {"Authorization": "Bearer key"}
_TEXT = "/v1/completions"
_HELLO = {"prompt": "hello", "max_tokens": 3, "ignore_eos": True}
_BAD_SCHEMA = {"structured_outputs": {"regex": "("}}
_REFUSALS = {
    "a body that is no object": (_TEXT, [], _KEY),
    "a parameter out of range": (_TEXT, _HELLO | {"temperature": 9}, _KEY),
    "an unknown token": (_TEXT, {"prompt": [10**6]}, _KEY),
    "a feature that it lacks": ("/v1/images/generations", {}, _KEY),
    "a broken pattern": (_TEXT, _HELLO | _BAD_SCHEMA, _KEY),
    "a prompt past the context": (_TEXT, {"prompt": [1] * 5000}, _KEY),
    "no key": (_TEXT, _HELLO, {}),
    "another origin": (_TEXT, _HELLO, _KEY | {"Origin": "http://elsewhere.invalid"}),
    "remote code": ("/v1/models/load", {"model": "tiny-llama", "trust_remote_code": True}, _KEY),
    "an unknown model": ("/v1/models/unload", {"model": "absent"}, _KEY),
    "an unknown route": ("/absent", {}, _KEY),
    "the wrong method": ("/health", {}, _KEY),
    "a body past the limit": (_TEXT, {"prompt": "a" * 2**23}, _KEY),
}


async def read(engine):
    app = create_app(engine, api_key="key", shutdown_grace=0, local_files_only=True)
    async with TestClient(TestServer(app)) as client:
        subjects = operations(await (await client.get("/openapi.json")).json())
        console = await client.get("/")
        subjects["GET /"] = [f"answers {console.status}", f"gives {console.content_type}"]
        for cause, (path, body, headers) in _REFUSALS.items():
            response = await client.post(path, data=io.BytesIO(json.dumps(body).encode()), headers=headers)
            error = (await response.json())["error"]
            subjects[f"refusal of {cause}"] = [
                f"has status {response.status}",
                *(f"has {field} {error[field]}" for field in ("code", "type")),
            ]
        # A metric shows its labels only once it has counted something.
        await (await client.post(_TEXT, json=_HELLO, headers=_KEY)).read()
        return subjects | metrics(await (await client.get("/metrics", headers=_KEY)).text())


def metrics(text):
    subjects = {}
    for family in text_string_to_metric_families(text):
        if family.name.startswith("cism:") and not family.name.endswith("_created"):
            labels = sorted({label for sample in family.samples for label in sample.labels})
            subjects[f"metric {family.name}"] = [f"is a {family.type}", f"has labels {', '.join(labels)}"]
    return subjects


def operations(document):
    subjects = {}
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        if path == "/v1/{feature}":  # only refuses, and gives way to each such feature that is built
            continue
        for method, operation in methods.items():
            route = f"{method.upper()} {re.sub(r'{.*?}', '*', path)}"
            status, reply = next(iter(operation["responses"].items()))
            subjects[route] = [f"answers {status}", "needs the key" if operation["security"] else "is public"]
            contents = {
                "body": operation.get("requestBody", {}).get("content", {}).get("application/json"),
                "reply": reply["content"].get("application/json"),
                "chunk": reply["content"].get("text/event-stream"),
            }
            for role, content in contents.items():
                for field, fact in _fields(content["schema"], "$", schemas) if content else ():
                    facts = subjects.setdefault(f"{route} {role} {field}", [])
                    if fact and fact not in facts and (role == "body" or fact.startswith("allows ")):
                        facts.append(fact)
    return subjects


def _fields(schema, path, schemas):
    """Pairs of a JSON path and a fact about it. The members of a union share their paths."""
    yield path, None  # a field of any type has no other fact
    if "$ref" in schema:
        yield from _fields(schemas[schema["$ref"].rpartition("/")[2]], path, schemas)
    for member in schema.get("anyOf", ()):
        yield from _fields(member, path, schemas)
    if "enum" in schema:
        yield from ((path, f"allows {json.dumps(value)}") for value in schema["enum"])
    elif "type" in schema:
        yield path, f"allows {schema['type']}"
    if schema.get("default") not in (None, [], {}):
        yield path, f"defaults to {json.dumps(schema['default'])}"
    if path == "$":
        yield from ((path, f"requires {name}") for name in schema.get("required", ()))
    for name, field in schema.get("properties", {}).items():
        yield from _fields(field, f"{path}.{name}", schemas)
    for keyword, step in (("items", "[]"), ("additionalProperties", ".*")):
        if schema.get(keyword):
            yield from _fields(schema[keyword], path + step, schemas)
