"""The body of a request for a clip, whether it is JSON or a form."""

import math
import re
from collections.abc import Iterator
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import Request

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.engine.inputs.trajectory import MAX_CAMERA_BYTES
from worldreel.server.errors import Refusal
from worldreel.server.intake.message import Message
from worldreel.server.intake.unpack import NOT_UTF8, parse_json, slices
from worldreel.server.web.incoming import MAX_BODY_BYTES, incoming_of

MAX_FIELDS = 2000
FILE_LIMITS = {
    "input_reference": MAX_IMAGE_BYTES,
    "poses": MAX_CAMERA_BYTES,
    "intrinsics": MAX_CAMERA_BYTES,
    "trajectory": MAX_CAMERA_BYTES,
    "walk": MAX_BODY_BYTES,
}
JSON, MULTIPART, URLENCODED = "application/json", "multipart/form-data", "application/x-www-form-urlencoded"

M = TypeVar("M", bound=Message)
Part = tuple[str, str | bytes]  # a name, and a field's text or a file's bytes


async def read_body(request: Request, model: type[M], file_limits: dict[str, int]) -> tuple[M, dict[str, bytes]]:
    """Its checked fields and its files. Call it within the request's `arrival`."""

    def parse(body: bytes) -> tuple[M, dict[str, bytes]]:
        fields, files = _parse(request.headers.get("content-type", ""), body, file_limits)
        checked = model.checked(fields)
        if unknown := checked.unknown():
            raise InputError("is not a field that this server knows", unknown[0])
        return checked, files

    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "unsupported_media_type", "Content-Encoding: send the body uncompressed")
    incoming = incoming_of(request)
    return await incoming.parse(parse, await incoming.body())


def _parse(content_type: str, body: bytes, file_limits: dict[str, int]) -> tuple[dict[str, Any], dict[str, bytes]]:
    kind = content_type.partition(";")[0].strip().lower()
    if kind == JSON:
        value = parse_json(body, "body")
        if not isinstance(value, dict):
            raise InputError("must be a JSON object", "body")
        return {name: item for name, item in value.items() if item is not None}, {}
    if kind not in (MULTIPART, URLENCODED):
        raise Refusal(415, "unsupported_media_type", f"Content-Type: send {MULTIPART} or {JSON}")
    fields: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    for name, value in _multipart(content_type, body) if kind == MULTIPART else _urlencoded(body):
        if isinstance(value, bytes):
            _check_file(name, value, file_limits)
            _put(files, name, value, name)
        elif value or name == "prompt":  # a browser sends the fields that were left blank
            _add_field(fields, name, value)
    return fields, files


def _multipart(content_type: str, body: bytes) -> list[Part]:
    parts: list[Part] = []
    count, ended = 0, False

    def add(part: Field | File) -> None:
        nonlocal count
        _check_count(count := count + 1)
        name = _text(part.field_name or b"", "body")
        if isinstance(part, Field):
            charset = parse_options_header(part.content_type)[1].get(b"charset", b"utf-8")
            parts.append((name, _text(part.value or b"", name, charset)))
        elif part.size or part.file_name:
            parts.append((name, part.file_object.getvalue()))  # type: ignore[union-attr]

    def end() -> None:
        nonlocal ended
        ended = True

    try:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise FormParserError("its Content-Type names no boundary")
        parser = FormParser(MULTIPART, add, add, end, boundary, config={"MAX_MEMORY_FILE_SIZE": math.inf})  # type: ignore[arg-type]
        for piece in slices(body):
            parser.write(piece)
        parser.finalize()
    except FormParserError as error:
        raise InputError(f"not a valid form: {str(error)[:200]}", "body") from None
    if not ended:
        raise InputError("the form is cut short: it has no closing boundary", "body")
    return parts


def _urlencoded(body: bytes) -> Iterator[Part]:
    """Not `parse_qsl`, which takes eighty times the memory of a form that is all escapes."""
    if re.match(rb"\s*\{", body):
        raise Refusal(415, "unsupported_media_type", f"Content-Type: this body is JSON, so send {JSON}")
    pairs = body.split(b"&", MAX_FIELDS)
    _check_count(len(pairs))
    for pair in pairs:
        name, _, value = pair.partition(b"=")
        field = _text(_unquote(name), "body")
        yield field, _text(_unquote(value), field)


def _unquote(data: bytes) -> bytearray:
    plain, rest = bytearray(), b""
    for piece in slices(data):
        piece = rest + piece.replace(b"+", b" ")
        escape = piece.find(b"%", -2)  # one that goes on in the next slice
        piece, rest = (piece, b"") if escape < 0 else (piece[:escape], piece[escape:])
        plain += unquote_to_bytes(piece)
    plain += rest
    return plain


def _text(data: bytes | bytearray, field: str, charset: bytes = b"utf-8") -> str:
    """Some clients label even plain ASCII with a charset of their own. Other text may only look like UTF-8."""
    try:
        if charset.lower() in (b"utf-8", b"utf8") or re.fullmatch(rb"[\t\n\r -~]*", data):
            return data.decode().removeprefix("\ufeff")  # which Notepad puts at the start of a file
    except UnicodeDecodeError:
        pass
    raise InputError(NOT_UTF8, field[:100])


def _check_count(fields: int) -> None:
    if fields > MAX_FIELDS:
        raise InputError(f"a form may have at most {MAX_FIELDS} fields", "body")


def _check_file(name: str, data: bytes, limits: dict[str, int]) -> None:
    if name not in limits:
        raise InputError(f"is not a file that this route takes; they are {', '.join(limits) or 'none'}", name[:100])
    if len(data) > limits[name]:
        raise Refusal(413, "too_large", f"{name}: is larger than the limit of {limits[name] // 2**20} MiB", name)


def _add_field(fields: dict[str, Any], name: str, value: str) -> None:
    """The OpenAI SDK sends a map as parts named `a[b]`, and a list as parts named `a[]`."""
    if name.endswith("[]"):
        reason = "a list loses its grouping in a form; send it as JSON text in one part, such as json.dumps(value)"
        raise InputError(reason, name[:100].replace("[]", ""))
    if nested := re.fullmatch(r"(\w{1,100})\[(\w{1,100})\]", name):
        _put(fields.setdefault(nested[1], {}), nested[2], value, name)
    else:
        _put(fields, name, value, name)


def _put(place: Any, key: str, value: str | bytes, name: str) -> None:
    if not isinstance(place, dict) or key in place:
        raise InputError("was sent twice", name[:100])
    place[key] = value
