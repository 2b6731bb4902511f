"""Clips, walks and latents, as objects in a folder or an S3 bucket."""

import asyncio
import os
import re
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, S3Store

from worldreel.engine.errors import InputError
from worldreel.server.record.outage import Away, DiskFailure, Outage

ID_KEY = "sessions/store-id"
PIECE_BYTES = 2**20
CREDENTIALS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
BAD_URL = "must be a folder or s3://BUCKET/PREFIX; give credentials and an endpoint in the AWS_ variables"


class Store:
    """An object appears whole or not at all. Reading one that is not there raises `FileNotFoundError`."""

    def __init__(self, location: str | None, home: Path) -> None:
        self._outage = Outage("store", map(os.environ.get, CREDENTIALS))
        self.folder: Path | None = None
        self._objects: LocalStore | S3Store
        if location is not None and "://" in location:
            self._objects = _bucket(location)
        else:
            self.folder = home if location is None else Path(location).expanduser().absolute()
            try:
                self._make_private("clips")
                self._make_private("sessions")
            except OSError as error:
                raise InputError(f"cannot write in {self.folder}: {error.strerror}", "store") from None
            self._objects = LocalStore(self.folder)

    def identify(self) -> str:
        """A name that is the same for all replicas that share this store. Blocks."""
        try:
            with suppress(FileNotFoundError):
                return bytes(self._objects.get(ID_KEY).bytes()).decode()
            with suppress(AlreadyExistsError):  # another replica is starting too
                self._objects.put(ID_KEY, secrets.token_hex(8).encode(), mode="create")
            return bytes(self._objects.get(ID_KEY).bytes()).decode()
        except (BaseError, OSError) as error:
            raise InputError(f"cannot be opened: {self._outage.describe(error)}", "store") from None

    async def put(self, key: str, content: bytes | IO[bytes], sync: bool = False) -> None:
        """With `sync`, it outlasts a power cut in a folder too. A file is read from its start."""
        if not isinstance(content, bytes):
            content.seek(0)
        with self._reporting(missing_is_failure=True):
            self._make_private(key.partition("/")[0])
            await self._objects.put_async(key, content, max_concurrency=2)
            if sync and self.folder is not None:
                await asyncio.to_thread(_sync, self.folder / key)

    async def get(self, key: str) -> bytes:
        with self._reporting():
            return bytes(await (await self._objects.get_async(key)).bytes_async())

    async def open(self, key: str, start: int = 0, stop: int | None = None) -> AsyncIterator[bytes]:
        """An object's bytes, or a range of them, a piece at a time."""
        with self._reporting():
            result = await self._objects.get_async(key, options={} if stop is None else {"range": (start, stop)})

        async def pieces() -> AsyncIterator[bytes]:
            with self._reporting():
                async for piece in result.stream(PIECE_BYTES):
                    yield bytes(piece)

        return pieces()

    async def download(self, key: str, file: IO[bytes]) -> None:
        async for piece in await self.open(key):
            await asyncio.to_thread(file.write, piece)
        file.seek(0)

    async def size(self, key: str) -> int:
        with self._reporting():
            return (await self._objects.head_async(key))["size"]

    async def keys(self, folder: str) -> list[str]:
        with self._reporting():
            return [entry["path"] for entry in await self._objects.list(folder).collect_async()]

    async def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._reporting():
            await self._objects.delete_async(key)

    async def delete_folder(self, folder: str) -> None:
        if self.folder is not None:  # a listing would leave the folder itself, and what a killed writer left in it
            await asyncio.to_thread(shutil.rmtree, self.folder / folder, ignore_errors=True)
        elif keys := await self.keys(folder):
            with self._reporting():
                await self._objects.delete_async(keys)

    def _make_private(self, name: str) -> None:
        """Objects hold users' prompts and pictures."""
        if self.folder is not None:
            (self.folder / name).mkdir(0o700, parents=True, exist_ok=True)

    @contextmanager
    def _reporting(self, missing_is_failure: bool = False) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            if isinstance(error, FileNotFoundError) and not missing_is_failure:
                raise FileNotFoundError from None  # the original's words have the bucket's address
            self._outage.begin(error)
            raise Away("store") if self.folder is None else DiskFailure(_without_paths(error)) from None
        self._outage.end()


def _bucket(url: str) -> S3Store:
    if not re.fullmatch(r"s3://[\w.-]+(/[^?#@]*)?", url):
        raise InputError(BAD_URL, "store")
    try:
        return S3Store.from_url(
            url,
            # Plain HTTP is used only if the operator's own AWS_ENDPOINT_URL asks for it.
            client_options={"allow_http": True, "connect_timeout": "3s", "read_timeout": "10s", "timeout": "10m"},
            # Clients are told to try again, and writers do so by themselves.
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=3)},
        )
    except BaseError:
        raise InputError(BAD_URL, "store") from None


def _without_paths(error: Exception) -> str:
    """The system's words for a failure, such as "No space left on device"."""
    number = re.search(r"os error (\d+)", str(error))
    return os.strerror(int(number[1])) if number else getattr(error, "strerror", None) or "see the server's log"


def _sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
