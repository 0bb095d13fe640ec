"""Checks JSON against what OpenAI and Anthropic publish of their APIs."""

import functools
import json
import os
from pathlib import Path

import anthropic.types
import jsonschema
import openai.types.chat
import openai.types.responses
import pydantic

# The official clients' types are generated from the published schemas. The names are OpenAI's.
TYPES = {
    "CreateChatCompletionResponse": openai.types.chat.ChatCompletion,
    "CreateChatCompletionStreamResponse": openai.types.chat.ChatCompletionChunk,
    "CreateCompletionResponse": openai.types.Completion,
    "CreateEmbeddingResponse": openai.types.CreateEmbeddingResponse,
    "Response": openai.types.responses.Response,
    "ResponseStreamEvent": openai.types.responses.ResponseStreamEvent,
    "anthropic.Message": anthropic.types.Message,
    "anthropic.Event": anthropic.types.RawMessageStreamEvent,
}


def with_nulls(node):
    """OpenAPI 3.0's `nullable`, as JSON Schema says it."""
    if isinstance(node, list):
        return [with_nulls(item) for item in node]
    if not isinstance(node, dict):
        return node
    own = {key: with_nulls(value) for key, value in node.items() if key != "nullable"}
    return {"anyOf": [own, {"type": "null"}]} if node.get("nullable") is True else own


@functools.cache
def published(name):
    """HEXPERT_OPENAPI may name the openapi.json of openai/openai-openapi."""
    if not (path := os.environ.get("HEXPERT_OPENAPI")) or name.startswith("anthropic."):
        return None
    components = with_nulls(json.loads(Path(path).read_text())["components"])
    schema = {"$ref": f"#/components/schemas/{name}", "components": components}
    return jsonschema.Draft202012Validator(schema)


@functools.cache
def adapter(name):
    return pydantic.TypeAdapter(TYPES[name])


def validate(name, *values):
    assert values
    for value in values:
        adapter(name).validate_json(json.dumps(value), strict=True)
        if validator := published(name):
            validator.validate(value)
