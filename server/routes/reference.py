"""/openapi.json, and /docs: the same schema as one page, with no script and nothing to fetch."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from html import escape
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from starlette.responses import HTMLResponse

from worldreel.server.access.callers import API_KEY, PLAY, allow
from worldreel.server.routes.schema import Schema, describe

router = APIRouter(tags=["reference"])

POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
details { border-top: 1px solid #8884; padding: .4rem 0 }
summary { cursor: pointer }
table { border-collapse: collapse; margin: .6rem 0; width: 100% }
td, th { border-bottom: 1px solid #8882; padding: .2rem 1rem .2rem 0; text-align: left; vertical-align: top }
"""
LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<", "maxLength": "length ≤"}


@cache
def schema_of(app: FastAPI) -> Schema:
    config = app.state.service.config
    servers = {"servers": [{"url": config.root_path}]} if config.root_path else {}
    return describe(app, needs_key=config.api_key is not None) | servers


@router.get("/openapi.json")
@allow(API_KEY, PLAY)
def openapi_schema(request: Request) -> dict[str, Any]:
    """This schema."""
    return schema_of(request.app)


@router.get("/docs", response_class=HTMLResponse)
@allow(API_KEY, PLAY)
def reference_page(request: Request) -> HTMLResponse:
    """This schema as a page."""
    return HTMLResponse("\n".join(_page(schema_of(request.app))), headers={"Content-Security-Policy": POLICY})


def _page(schema: Schema) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    yield f"<title>Worldreel's HTTP API</title><style>{STYLE}</style><h1>Worldreel's HTTP API</h1>"
    yield f'<p>{escape(schema["info"]["description"])} The schema is <a href="openapi.json">openapi.json</a>.</p>'
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            yield f"<details><summary><code>{method.upper()} {escape(path)}</code> {_about(operation)}</summary>"
            fields = [(p["name"], p["schema"], p["required"]) for p in operation.get("parameters", ())]
            yield _fields("Parameter", fields)
            yield f"<p>Body: {_content(operation['requestBody'])}</p>" if "requestBody" in operation else ""
            answers = [(code, _content(reply), _about(reply)) for code, reply in operation["responses"].items()]
            yield _table(("Status", "Content", "Meaning"), answers) + "</details>"
    for name, definition in sorted(schema["components"]["schemas"].items()):
        properties, required = definition.get("properties", {}), definition.get("required", ())
        yield f'<h2 id="{escape(name)}">{escape(name)}</h2><p>{_about(definition)}</p>'
        yield _fields("Field", [(field, inner, field in required) for field, inner in properties.items()])


def _fields(heading: str, fields: list[tuple[str, Schema, bool]]) -> str:
    rows = []
    for name, schema, required in fields:
        default = "required" if required else "" if schema.get("default") is None else json.dumps(schema["default"])
        rows.append((f"<code>{escape(name)}</code>", _kind(schema), escape(default), _about(schema)))
    return _table((heading, "Type", "Default", "Meaning"), rows) if rows else ""


def _table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join("<tr><td>" + "<td>".join(row) for row in rows)
    return f"<table><tr><th>{'<th>'.join(headings)}{body}</table>"


def _content(holder: Schema) -> str:
    kinds = holder.get("content", {})
    return "; ".join(f"{escape(kind)}: {_kind(content['schema'])}" for kind, content in kinds.items())


def _about(holder: Schema) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", escape(holder.get("description", "")))


def _kind(schema: Schema) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " or ".join(map(_kind, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return escape(" or ".join(map(json.dumps, schema.get("enum") or [schema["const"]])))
    if "items" in schema:
        return f"list of {_kind(schema['items'])}"
    kind = "file" if schema.get("format") == "binary" else schema.get("type", "any")
    return escape(
        ", ".join([kind, *(f"{sign} {schema[limit]:.15g}" for limit, sign in LIMITS.items() if limit in schema)])
    )
