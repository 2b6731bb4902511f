"""The OpenAPI schema, and how a route declares what FastAPI cannot see in its signature."""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter

from worldreel.server.access.callers import ANYONE, allowed
from worldreel.server.errors import HEADERS, MEANINGS, ErrorReply
from worldreel.server.intake.forms import JSON, MULTIPART, URLENCODED

Schema = dict[str, Any]
Responses = dict[int | str, Schema]

REFERENCE = "#/components/schemas/{model}"
BINARY = {"type": "string", "format": "binary"}
REQUEST_ID = {
    "name": "x-request-id",
    "in": "header",
    "required": False,
    "schema": {"type": "string", "description": "Labels the request's log lines: up to 64 letters, digits, _ . and -"},
}
KEY_OR_TOKEN = "The API key (`--api-key`), or a token whose scope is among the route's `x-allow`."
SCALARS = ("string", "integer", "number", "boolean")


def takes(model: type[BaseModel], files: Collection[str] = (), example: Schema | None = None) -> Schema:
    """`openapi_extra` for a route that reads these fields and files with `read_body`."""
    whole = model.model_json_schema(ref_template=REFERENCE)
    inner, name = whole.pop("$defs", {}), model.__name__
    whole["additionalProperties"] = False
    texts = {field: _in_a_form(schema) for field, schema in whole["properties"].items()}
    bodies = {
        MULTIPART: (f"{name}Multipart", whole | {"properties": texts | dict.fromkeys(files, BINARY)}),
        JSON: (name, whole),
        URLENCODED: (f"{name}Form", whole | {"properties": texts}),
    }
    content = {kind: {"schema": {"$ref": REFERENCE.format(model=title)}} for kind, (title, _) in bodies.items()}
    if example is not None:
        content[JSON]["example"] = example
    definitions = inner | {title: schema | {"title": title} for title, schema in bodies.values()}
    return {"requestBody": {"required": True, "content": content}, "x-definitions": definitions}


def takes_file(media_type: str = "application/octet-stream") -> Schema:
    """`openapi_extra` for a route whose body is one file."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": BINARY}}}}


def sends(*media_types: str, ranges: bool = False, headers: dict[str, str] | None = None) -> Responses:
    """`responses` for a route that answers with a file. A `FileResponse` also serves `ranges` of it."""
    content = {kind: {"schema": {"type": "string"} if kind.startswith("text/") else BINARY} for kind in media_types}
    described = {name: {"description": text, "schema": {"type": "string"}} for name, text in (headers or {}).items()}
    whole: Responses = {200: {"description": "The content", "content": content, "headers": described}}
    part = {"description": "The part that a Range header asks for", "content": content}
    return whole | {206: part, 416: {"description": "The range lies outside the file"}} if ranges else whole


def fails(*statuses: int) -> Responses:
    """`responses` for errors beyond those that `_complete` adds to every route of its kind."""
    content = {JSON: {"schema": {"$ref": REFERENCE.format(model=ErrorReply.__name__)}}}
    return {
        status: {
            "description": MEANINGS[status],
            "content": content,
            "headers": {name: {"schema": {"type": "string"}} for name in HEADERS.get(status, ())},
        }
        for status in statuses
    }


def operation_id(route: APIRoute) -> str:
    """A generated client names its functions after these."""
    return f"head_{route.name}" if route.methods == {"HEAD"} else route.name


def describe(app: FastAPI, needs_key: bool) -> Schema:
    summary = "Clips, models and the ledger. Live streams are WebSockets, which OpenAPI cannot describe."
    schema = get_openapi(title=app.title, version=version("worldreel"), description=summary, routes=app.routes)
    components, error = schema["components"], TypeAdapter(ErrorReply).json_schema(ref_template=REFERENCE)
    definitions = components["schemas"]
    definitions |= error.pop("$defs") | {ErrorReply.__name__: error}
    del definitions["HTTPValidationError"], definitions["ValidationError"]  # FastAPI's 422, which we never send
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer", "description": KEY_OR_TOKEN}}
    roles = {operation_id(route): allowed(route.endpoint) for route in app.state.routes if isinstance(route, APIRoute)}
    for operations in schema["paths"].values():
        for method, operation in operations.items():
            definitions |= operation.pop("x-definitions", {})
            operation["x-allow"] = sorted(roles[operation["operationId"]])
            _complete(operation, method, locked=needs_key and ANYONE not in operation["x-allow"])
    return schema


def _complete(operation: Schema, method: str, locked: bool) -> None:
    places = {parameter["in"] for parameter in operation.get("parameters", ())}
    statuses = [500, 503]
    statuses += [400] * ("query" in places) + [404] * ("path" in places) + [401, 403] * locked
    statuses += [403] * (method not in ("get", "head")) + [400, 408, 413, 415, 429] * ("requestBody" in operation)
    responses = {str(status): response for status, response in fails(*statuses).items()} | operation["responses"]
    operation["responses"] = {
        status: {part: value for part, value in response.items() if value and (part, method) != ("content", "head")}
        for status, response in sorted(responses.items())
        if status != "422"
    }
    operation.setdefault("parameters", []).append(REQUEST_ID)
    if locked:
        operation["security"] = [{"key": []}]


def _in_a_form(schema: Schema) -> Schema:
    """A form has no null, and carries an object or a list as JSON text."""
    kinds = [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]
    about = {part: schema[part] for part in ("description", "default") if schema.get(part) is not None}
    if len(kinds) == 1 and kinds[0].get("type") in SCALARS:
        return kinds[0] | about
    return {"type": "string", "description": f"{about.get('description', '')} An object or a list goes as JSON text."}
