"""The body of a request for a clip, whether it is JSON or a form."""

import io
import re
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser, MultipartPart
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
}
JSON, MULTIPART, URLENCODED = "application/json", "multipart/form-data", "application/x-www-form-urlencoded"

M = TypeVar("M", bound=Message)


async def read_body(request: Request, model: type[M], file_limits: dict[str, int]) -> tuple[M, dict[str, bytes]]:
    """Its checked fields and its files. Call it within the request's `arrival`."""
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refusal(415, "unsupported_media_type", "Content-Encoding: send the body uncompressed")
    incoming = incoming_of(request)
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()

    def from_multipart(form: MultipartForm) -> tuple[M, dict[str, bytes]]:
        files = _read_files(form.files(), file_limits)
        return _checked(model, _gather_fields(form.texts())), files

    def from_bytes(body: bytes) -> tuple[M, dict[str, bytes]]:
        return _checked(model, _fields_of(kind, body)), {}

    if kind == MULTIPART:
        with closing(MultipartForm(request.headers, incoming.pieces())) as form:
            await form.receive()
            return await incoming.parse(from_multipart, form)
    with io.BytesIO() as body:
        async for piece in incoming.pieces():
            body.write(piece)
        return await incoming.parse(from_bytes, body.getvalue())


class MultipartForm(MultiPartParser):
    """Starlette's parser, which spools large files to disk.

    As it comes, it reads text that is not UTF-8 as Latin-1, and takes a form that is cut short for a whole one.
    """

    def __init__(self, headers: Headers, pieces: AsyncGenerator[bytes, None]) -> None:
        super().__init__(headers, pieces, max_files=MAX_FIELDS, max_fields=MAX_FIELDS, max_part_size=MAX_BODY_BYTES)
        self._text_parts: list[MultipartPart] = []
        self._is_whole = False

    def on_part_end(self) -> None:
        if self._current_part.file is None:
            self._text_parts.append(self._current_part)
        else:
            super().on_part_end()

    def on_end(self) -> None:
        self._is_whole = True

    async def receive(self) -> None:
        try:
            await self.parse()
        except MultiPartException as error:
            raise InputError(f"not a valid form: {str(error.__cause__ or error.message)[:200]}", "body") from None
        except OSError as error:
            raise Refusal(507, "storage_error", f"the server could not store the upload: {error.strerror}") from None
        if not self._is_whole:
            raise InputError("the form is cut short: it has no closing boundary", "body")

    def texts(self) -> Iterator[tuple[str, str]]:
        for part in self._text_parts:
            _, options = parse_options_header(dict(part.item_headers).get(b"content-type"))
            yield part.field_name, _text(part.data, part.field_name, options.get(b"charset", b"utf-8"))

    def files(self) -> list[tuple[str, UploadFile]]:
        return [(name, item) for name, item in self.items if isinstance(item, UploadFile)]

    def close(self) -> None:
        for file in self._files_to_close_on_error:  # this list has the file that a cut form ended in, too
            file.close()


def _checked(model: type[M], fields: dict[str, Any]) -> M:
    checked = model.checked(fields)
    if unknown := checked.unknown():
        raise InputError("is not a field that this server knows", unknown[0])
    return checked


def _fields_of(kind: str, body: bytes) -> dict[str, Any]:
    if kind == URLENCODED:
        return _gather_fields(_urlencoded(body))
    if kind != JSON:
        raise Refusal(415, "unsupported_media_type", f"Content-Type: send {MULTIPART} or {JSON}")
    value = parse_json(body, "body")
    if not isinstance(value, dict):
        raise InputError("must be a JSON object", "body")
    return {name: item for name, item in value.items() if item is not None}


def _read_files(uploads: Iterable[tuple[str, UploadFile]], limits: dict[str, int]) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    for name, upload in uploads:
        if not upload.size and not upload.filename:
            continue  # a browser sends the file inputs that were left blank
        if name not in limits:
            raise InputError(f"is not a file that this route takes; they are {', '.join(limits) or 'none'}", name[:100])
        if (upload.size or 0) > limits[name]:
            raise Refusal(413, "too_large", f"{name}: is larger than the limit of {limits[name] // 2**20} MiB", name)
        _put(files, name, upload.file.read(), name)
    return files


def _gather_fields(texts: Iterable[tuple[str, str]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in texts:
        if value or name == "prompt":  # a browser sends the fields that were left blank
            _add_field(fields, name, value)
    return fields


def _urlencoded(body: bytes) -> Iterator[tuple[str, str]]:
    """Starlette's parser and `parse_qsl` take eighty times the memory of a form that is all escapes."""
    if re.match(rb"\s*\{", body):
        raise Refusal(415, "unsupported_media_type", f"Content-Type: this body is JSON, so send {JSON}")
    pairs = body.split(b"&", MAX_FIELDS)
    if len(pairs) > MAX_FIELDS:
        raise InputError(f"a form may have at most {MAX_FIELDS} fields", "body")
    for pair in pairs:
        name, _, value = pair.partition(b"=")
        field = _text(_unquote(name), "body")
        yield field, _text(_unquote(value), field)


def _unquote(data: bytes) -> bytearray:
    """A slice at a time. An escape that a slice cuts in two is carried over to the next."""
    plain, carried = bytearray(), b""
    for piece in slices(data):
        piece = carried + piece.replace(b"+", b" ")
        cut_escape = piece.find(b"%", -2)
        end = len(piece) if cut_escape < 0 else cut_escape
        plain += unquote_to_bytes(piece[:end])
        carried = piece[end:]
    plain += carried
    return plain


def _text(data: bytes | bytearray, field: str, charset: bytes = b"utf-8") -> str:
    """Some clients label even plain ASCII with a charset of their own. Other text may only look like UTF-8."""
    try:
        if charset.lower() in (b"utf-8", b"utf8") or re.fullmatch(rb"[\t\n\r -~]*", data):
            return data.decode().removeprefix("\ufeff")  # Notepad starts a file with this mark
    except UnicodeDecodeError:
        pass
    raise InputError(NOT_UTF8, field[:100])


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
