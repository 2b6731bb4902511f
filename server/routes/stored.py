"""An object of the store as a response, with the byte ranges that a video element asks for when it seeks."""

import hashlib
import re

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from worldreel.server.record.store import Store


async def stored_response(request: Request, store: Store, key: str, media_type: str, filename: str) -> Response:
    """For an object that never changes. Raises `FileNotFoundError` if it is not there."""
    size = await store.size(key)
    etag = f'"{hashlib.sha256(f"{key} {size}".encode()).hexdigest()[:32]}"'
    headers = {"Accept-Ranges": "bytes", "ETag": etag, "Content-Disposition": f'attachment; filename="{filename}"'}
    wanted = _wanted_range(request.headers.get("range", ""), size)
    if wanted is None or request.headers.get("if-range", etag) != etag:
        wanted, status = range(size), 200
    elif not wanted:
        return PlainTextResponse(status_code=416, headers={"Content-Range": f"bytes */{size}"})
    else:
        status, headers["Content-Range"] = 206, f"bytes {wanted.start}-{wanted.stop - 1}/{size}"
    headers["Content-Length"] = str(len(wanted))
    if request.method == "HEAD" or not wanted:
        return Response(None, status, headers, media_type)
    return StreamingResponse(await store.open(key, wanted.start, wanted.stop), status, headers, media_type)


def _wanted_range(header: str, size: int) -> range | None:
    """None for anything but one range of bytes, which HTTP lets a server answer with the whole."""
    found = re.fullmatch(r"bytes=(\d{0,18})-(\d{0,18})", header.strip().lower(), re.ASCII)
    if found is None or not any(found.groups()):
        return None
    first, last = found.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    return range(int(first), min(size, int(last) + 1) if last else size)
