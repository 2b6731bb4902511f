"""A file behind a URL or on the Hugging Face hub, read with HTTP Range requests."""

import functools
import logging
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import quote

import httpx
from huggingface_hub import constants, get_token, hf_hub_url

from worldreel.engine.checkpoints.files.sources import BLOCK, Source
from worldreel.engine.errors import InputError

log = logging.getLogger("worldreel.models")

MAX_WAIT = 600.0  # seconds for which a server may keep asking us to come back
RETRY_PAUSES = (0.0, 1.0, 4.0)  # seconds; a transfer that makes progress starts the count again
HUB_FILE = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


class Interrupted(Exception):
    """A failure that another attempt may get past."""

    def __init__(self, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.headers = headers or {}


class Patience:
    """Waits as long as a busy server asks, up to a total."""

    def __init__(self) -> None:
        self.left = MAX_WAIT

    def wait(self, headers: Mapping[str, str], name: str) -> bool:
        """False at once if the reply names no time, or one that is too far off."""
        asked, pause = headers.get("Retry-After", ""), None
        with suppress(ValueError):
            pause = max(
                1.0, int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time()
            )
        if pause is None or pause > self.left:
            return False
        log.warning("the server of %s is busy, and asks for a pause of %.0f s", name, pause)
        self.left -= pause
        time.sleep(pause)
        return True


@functools.cache
def client() -> httpx.Client:
    # httpx drops the Authorization header when a redirect leaves the origin.
    return httpx.Client(follow_redirects=True, timeout=30, headers={"Accept-Encoding": "identity"})


def on_hub(url: httpx.URL) -> bool:
    hub = httpx.URL(constants.ENDPOINT)
    return (url.scheme, url.host, url.port) == (hub.scheme, hub.host, hub.port)


def open_remote(location: str) -> "RemoteFile":
    try:
        if location.startswith("hf://"):
            match = HUB_FILE.fullmatch(location)
            if not match:
                raise ValueError("a hub file is written hf://OWNER/REPO/PATH or hf://OWNER/REPO@REVISION/PATH")
            url = httpx.URL(hf_hub_url(match["repo"], match["file"], revision=match["revision"]))
        else:
            url = httpx.URL(location)
            if on_hub(url):  # the address in a browser's bar is that of a page about the file
                url = url.copy_with(raw_path=re.sub(rb"^(/[^/]+/[^/]+)/blob/", rb"\1/resolve/", url.raw_path))
    except (ValueError, httpx.InvalidURL) as error:
        raise InputError(f"cannot use {location}: {error}") from None
    return RemoteFile(url)


class RemoteFile(Source):
    def __init__(self, url: httpx.URL) -> None:
        self.url = url
        self.name = str(url.copy_with(userinfo=b"", query=None))  # either may hold a secret
        if on_hub(url) and constants.HF_HUB_OFFLINE:
            raise InputError(f"cannot fetch {self.name}: HF_HUB_OFFLINE is set")
        self._target = url  # where redirects led, so that they are followed once and not for every tensor
        self._version: tuple[int, str | None] | None = None  # size and ETag
        list(self._blocks(0, 1))

    def sibling(self, name: str) -> Source:
        return RemoteFile(self.url.join(quote(name)))

    def _blocks(self, offset: int, length: int) -> Iterator[bytes]:
        held = bytearray()
        for piece in self._resuming(offset, offset + length):
            held += piece
            while len(held) >= BLOCK:
                yield bytes(memoryview(held)[:BLOCK])
                del held[:BLOCK]
        if held:
            yield bytes(held)

    def _resuming(self, start: int, end: int) -> Iterator[bytes]:
        failures, patience = 0, Patience()
        while start < end:
            try:
                for piece in self._request(start, end):
                    start += len(piece)
                    failures = 0
                    yield piece
                if start < end:
                    raise Interrupted("the reply ended early")
            except (httpx.HTTPError, Interrupted) as error:
                if not (isinstance(error, Interrupted) and patience.wait(error.headers, self.name)):
                    if failures == len(RETRY_PAUSES):
                        raise OSError(f"cannot fetch {self.name}: {error}") from None
                    time.sleep(RETRY_PAUSES[failures])
                    failures += 1
                self._target = self.url  # a signed address may have expired

    def _request(self, start: int, end: int) -> Iterator[bytes]:
        target = self._target
        headers = {"Range": f"bytes={start}-{end - 1}"}
        if on_hub(target) and (token := get_token()):
            headers["Authorization"] = f"Bearer {token}"
        with client().stream("GET", target, headers=headers) as response:
            self._check_status(response, redirected=target != self.url)
            self._check_range(response, start, end)
            self._pin([*response.history, response][0].headers.get("X-Repo-Commit", ""))
            self._target = self.url if response.url == target and on_hub(target) else response.url
            for piece in response.iter_raw():
                start += len(piece)
                if start > end:
                    raise InputError(f"the server of {self.name} sent more than the Range asked for")
                yield piece

    def _pin(self, commit: str) -> None:
        """Stay at the commit that first answered, for the rest of this file and for the shards beside it."""
        if on_hub(self.url) and re.fullmatch(r"[0-9a-f]{40}", commit):
            path = re.sub(rb"(?<=/resolve/)[^/]+", commit.encode(), self.url.raw_path, count=1)
            self.url = self.url.copy_with(raw_path=path)

    def _check_status(self, response: httpx.Response, redirected: bool) -> None:
        if response.status_code == 206:
            return
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        if response.is_success:
            raise InputError(
                f"the server of {self.name} ignores Range requests, so parts of the file cannot be fetched; "
                "download it and name the local copy"
            )
        if redirected or response.is_server_error or response.status_code == 429:
            raise Interrupted(status, response.headers)
        if on_hub(self.url):
            status += "; name a file (of a sharded model, its index), and for a private or gated one set HF_TOKEN"
        raise InputError(f"cannot fetch {self.name}: {status}")

    def _check_range(self, response: httpx.Response, start: int, end: int) -> None:
        match = re.fullmatch(rf"bytes {start}-{end - 1}/(\d{{1,18}})", response.headers.get("Content-Range", ""))
        if not match:
            raise InputError(f"the server of {self.name} did not answer with the Range asked for and the file's size")
        version = (int(match[1]), response.headers.get("ETag"))
        if self._version not in (None, version):
            raise InputError(f"{self.name} changed on the server while it was read")
        self._version = version
        self.size = version[0]
