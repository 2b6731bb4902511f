"""Input that a request names instead of sending. Paths and remote URLs are off until the operator allows them."""

import asyncio
import base64
import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx

from worldreel.engine.errors import InputError
from worldreel.engine.inputs.image import MAX_IMAGE_BYTES
from worldreel.server.config import ServerConfig, listed
from worldreel.server.intake.unpack import slices

FETCH_S = 20
_HEADERS = {"Accept-Encoding": "identity", "User-Agent": "worldreel"}
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_NOT_DIGITS = bytes(byte for byte in range(256) if not bytes([byte]).isalnum() and byte not in b"+/-_")


class Sources:
    def __init__(self, config: ServerConfig) -> None:
        self._root = None if config.file_root is None else config.file_root.expanduser().resolve()
        self._hosts = listed(config.image_hosts)

    def path(self, name: str, field: str) -> Path:
        if self._root is None:
            hint = "send the data itself (with curl, put @ before a file's path)"
            raise InputError(f"paths on the server are off (see --file-root); {hint}", field)
        try:
            path = (self._root / name).resolve()
            if path.is_relative_to(self._root) and (path.is_file() or path.is_dir()):
                return path
        except (OSError, ValueError, RuntimeError):
            pass  # the same answer as for any other bad name, which reveals nothing about the disk
        raise InputError(f"{name[:200]!r} is not in the server's file root", field)

    async def image(self, source: str, field: str, count: Callable[[int], None] = lambda size: None) -> bytes:
        """`count` hears of bytes before they are held, and may refuse them by raising."""
        scheme = source[:10].partition(":")[0].lower()
        if scheme == "data":
            count(len(source) * 3 // 4)
            return await asyncio.to_thread(decode_data_url, source, field)
        if scheme in ("http", "https"):
            return await self._fetch(source, field, count)
        try:
            with (path := self.path(source, field)).open("rb") as file:
                count(size := min(path.stat().st_size, MAX_IMAGE_BYTES + 1))
                return await asyncio.to_thread(file.read, size)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}", field) from error

    async def _fetch(self, source: str, field: str, count: Callable[[int], None]) -> bytes:
        data = io.BytesIO()
        try:
            url = httpx.URL(source)
            if url.host not in self._hosts:
                raise InputError(
                    "this server does not fetch from that host (see --image-hosts); use a data: URL", field
                )
            if not 0 <= (url.port or 0) <= 65535:
                raise InputError("the URL's port is out of range", field)
            # Redirects are not followed, since they could lead to any host. Raw bytes cannot be a compression bomb.
            client = await asyncio.to_thread(httpx.AsyncClient, headers=_HEADERS)
            async with asyncio.timeout(FETCH_S), client, client.stream("GET", url) as response:
                if response.status_code != 200:
                    raise InputError(f"the URL answered with status {response.status_code}", field)
                async for part in response.aiter_raw():
                    count(len(part))
                    data.write(part)
                    if data.tell() > MAX_IMAGE_BYTES:
                        break  # this is already over the limit
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError, UnicodeError) as error:
            raise InputError(f"the URL could not be fetched ({type(error).__name__})", field) from error
        return data.getvalue()


def decode_data_url(url: str, field: str) -> bytes:
    """Of either alphabet, with or without padding and line breaks."""
    start, image, rest = url.find(",", 0, 1000) + 1, io.BytesIO(), b""
    with suppress(ValueError):
        if url[:start].lower().endswith(";base64,"):
            for piece in slices(url, start):
                digits = rest + piece.encode("ascii").translate(_TO_STANDARD, _NOT_DIGITS)
                whole = len(digits) // 4 * 4
                image.write(base64.b64decode(digits[:whole]))
                rest = digits[whole:]
            image.write(base64.b64decode(rest + b"=="))
            return image.getvalue()
    raise InputError("a data: URL must hold base64, as in data:image/png;base64,...", field)
