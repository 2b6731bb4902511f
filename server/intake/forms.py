"""The body of a request for a clip, whether it is JSON or a form."""

import re
from typing import Any
from urllib.parse import parse_qsl

from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.engine.inputs.trajectory import MAX_CAMERA_BYTES
from worldreel.server.errors import Refusal
from worldreel.server.intake.unpack import parse_json
from worldreel.server.web.gate import MAX_BODY_BYTES

MAX_FIELDS = 2000
FILE_LIMITS = {"input_reference": MAX_IMAGE_BYTES, "poses": MAX_CAMERA_BYTES, "intrinsics": MAX_CAMERA_BYTES}


async def read_body(request: Request) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Its fields and its files."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind == "application/json":
        body = parse_json(await request.body(), "body")
        if not isinstance(body, dict):
            raise InputError("must be a JSON object", "body")
        return {name: value for name, value in body.items() if value is not None}, {}
    if kind == "multipart/form-data":
        form = await _multipart(request)
    elif kind == "application/x-www-form-urlencoded":
        form = _urlencoded(await request.body())
    else:
        raise Refusal(415, "unsupported_media_type", "Content-Type: send multipart/form-data or application/json")
    fields: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    try:
        for name, value in form.multi_items():
            if isinstance(value, UploadFile):
                await _add_file(files, name, value)
            elif value or name == "prompt":  # a browser sends the fields that were left blank
                _add_field(fields, name, value)
    finally:
        await form.close()
    return fields, files


class _Multipart(MultiPartParser):
    whole = False

    def on_end(self) -> None:
        self.whole = True


async def _multipart(request: Request) -> FormData:
    parser = _Multipart(
        request.headers, request.stream(), max_files=8, max_fields=MAX_FIELDS, max_part_size=MAX_BODY_BYTES
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise InputError(error.message, "body") from None
    if not parser.whole:  # Starlette would drop the unfinished part without a word
        await form.close()
        raise InputError("the form is cut short: it has no closing boundary", "body")
    return form


def _urlencoded(body: bytes) -> FormData:
    """Starlette would read the unescaped UTF-8 of `curl -d` as Latin-1."""
    if re.match(rb"\s*\{", body):
        raise Refusal(415, "unsupported_media_type", "Content-Type: this body is JSON, so send application/json")
    try:
        return FormData([*parse_qsl(body.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS)])
    except ValueError:
        raise InputError(f"a form must be UTF-8, with at most {MAX_FIELDS} fields", "body") from None


async def _add_file(files: dict[str, bytes], name: str, upload: UploadFile) -> None:
    if name not in FILE_LIMITS:
        raise InputError(f"is not a file that this server takes; they are {', '.join(FILE_LIMITS)}", name[:100])
    if name in files:
        raise InputError("was sent twice", name)
    if (upload.size or 0) > FILE_LIMITS[name]:
        raise Refusal(413, "too_large", f"{name}: is larger than the limit of {FILE_LIMITS[name] // 2**20} MiB", name)
    if upload.size or upload.filename:
        files[name] = await upload.read()


def _add_field(fields: dict[str, Any], name: str, value: str) -> None:
    """The OpenAI SDK sends a map as parts named `a[b]`, and a list as parts named `a[]`."""
    if name.endswith("[]"):
        reason = "a list loses its grouping in a form; send it as JSON text in one part, such as json.dumps(value)"
        raise InputError(reason, name[:100].replace("[]", ""))
    if name in FILE_LIMITS:
        raise InputError("must be an uploaded file (with curl, put @ before its path)", name)
    place, key = fields, name
    if nested := re.fullmatch(r"(\w+)\[(\w+)\]", name):
        place, key = fields.setdefault(nested[1], {}), nested[2]
    if not isinstance(place, dict) or key in place:
        raise InputError("was sent twice", name[:100])
    place[key] = value
