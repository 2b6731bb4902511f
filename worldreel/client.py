"""`Client`: clips, live streams and the ledger from a running server."""

import io
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path
from typing import IO, Any, Self

import httpx

from worldreel.arguments import ImageLike, Keywords, WalkLike, data_url, image_bytes, request_fields
from worldreel.client_stream import ClientStream, Remote, as_exception
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.options import FileKind, file_options
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import write_walk
from worldreel.engine.shapes import parse_size
from worldreel.stream import Stream
from worldreel.video import save_mp4, video_tag

POLL_S, MAX_POLL_S = 0.25, 2  # a clip far back in the queue is asked about less often
DELETE_S = 5
OUTAGE_S = 60  # a clip outlives a restart of its server, so waiting for one is worth it


@dataclass(frozen=True)
class Clip:
    id: str
    mp4: bytes = field(repr=False)
    seed: int
    size: tuple[int, int]
    num_frames: int
    prompts: tuple[dict[str, Any], ...] = ()  # each timed prompt, with the frame at which it took effect

    def save(self, path: str | PathLike) -> None:
        save_mp4(path, self.mp4)

    def _repr_html_(self) -> str:
        return video_tag(self.mp4)


class TryAgain(GenerationError):
    """The server is full, loading or stopping."""

    def __init__(self, message: str, is_full: bool = False, retry_after: str = "") -> None:
        super().__init__(message)
        self.is_full = is_full
        self.wait_s: float = min(int(retry_after), OUTAGE_S) if retry_after.isdecimal() else 1


class Client:
    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise InputError("must start with http:// or https://", "base_url")
        self._url = base_url.rstrip("/").removesuffix("/v1")  # OpenAI's SDK has its users add that
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(base_url=self._url, headers=self._headers, timeout=120)
        self._open_clips: set[str] = set()

    def clip(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        *,
        progress: Callable[[int], object] | None = None,
        **options: Any,
    ) -> Clip:
        """Wait for an MP4. `progress` is called with each new percentage. The clip is then deleted from the server."""
        return self._clip({"prompt": prompt, "image": image, **options}, progress)

    def stream(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        *,
        prefetch: bool = False,
        **options: Any,
    ) -> Stream:
        """Endless, unless `frames` or `actions` gives it a length. With `prefetch`, the server keeps a chunk ahead."""
        return ClientStream(*self._stream_start({"prompt": prompt, "image": image, **options}), prefetch)

    def ledger(self) -> dict[str, Any]:
        """The steady-state report of what the server has made since it started."""
        return self._call("GET", "/v1/ledger").json()

    def close(self) -> None:
        """Clips that other threads still wait for are cancelled."""
        self._http.close()  # first, so that those threads ask for no more
        with suppress(httpx.HTTPError):
            for path in self._open_clips.copy():
                httpx.delete(self._url + path, headers=self._headers, timeout=DELETE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream_start(self, keywords: Keywords) -> tuple[Remote, dict[str, Any]]:
        model, image = self._model(), keywords.get("image")
        start = self._fields(model, {**keywords, "image": None})
        if image is not None:
            start["image_reference"] = {"image_url": data_url(image_bytes(image))}
        return Remote(self._url, self._headers, model, self._download_walk), start

    def _clip(self, keywords: Keywords, progress: Callable[[int], object] | None, walk_to: Path | None = None) -> Clip:
        image = keywords.get("image")
        fields = self._fields(self._model(), {**keywords, "image": None})
        files = {} if image is None else {"input_reference": image_bytes(image)}
        with self._queued_clip(fields, files) as video:
            for warning in video["warnings"]:
                warnings.warn(warning, stacklevel=3)
            mp4 = self._wait_for_mp4(video, progress)
            if walk_to is not None:
                self._download_walk(video["id"], walk_to, {})
        size, prompts = parse_size(video["size"]), tuple(video["prompts"])
        return Clip(video["id"], mp4, video["seed"], size, video["num_frames"], prompts)

    @contextmanager
    def _queued_clip(
        self, fields: dict[str, Any], files: dict[str, bytes], wait_for_room: bool = False
    ) -> Iterator[dict[str, Any]]:
        """The video object of a new clip, which is deleted from the server afterwards, finished or not."""
        post = self._call_patiently if wait_for_room else self._call
        video = post("POST", "/v1/videos", data=fields, files=files).json()
        path = f"/v1/videos/{video['id']}"
        self._open_clips.add(path)
        try:
            yield video
        finally:
            with suppress(httpx.HTTPError):
                self._http.delete(path, timeout=DELETE_S)
            self._open_clips.discard(path)

    def _wait_for_mp4(self, video: dict[str, Any], progress: Callable[[int], object] | None = None) -> bytes:
        """It polls, since a proxy in front of the server may cut off a reply that takes minutes to start."""
        path, reported = f"/v1/videos/{video['id']}", None
        while True:
            if progress is not None and video["progress"] != reported:
                reported = video["progress"]
                progress(reported)
            if video["status"] == "failed":
                raise GenerationError(video["error"]["message"])
            if video["status"] == "completed":
                return self._call_patiently("GET", f"{path}/content").content
            time.sleep(min(POLL_S * (video["queue_position"] or 1), MAX_POLL_S))
            video = self._call_patiently("GET", path).json()

    def _fields(self, model: dict[str, Any], keywords: Keywords) -> dict[str, Any]:
        has_walk = any(keywords.get(name) is not None for name in file_options(FileKind.WALK))
        if keywords.get("prompt") is None and not has_walk:
            keywords = {**keywords, "prompt": model["default_prompt"]}
        return request_fields(keywords, partial(self._upload_walk, any_model=keywords.get("replay") is not None))

    def _upload_walk(self, walk: WalkLike, any_model: bool) -> str:
        with self._walk_file(walk) as file:
            query = {"any_model": True} if any_model else None
            return self._call("POST", "/v1/sessions", params=query, content=file).json()["id"]

    def _walk_file(self, walk: WalkLike) -> IO[bytes]:
        if isinstance(walk, Walk):
            write_walk(file := io.BytesIO(), walk)
            file.seek(0)
            return file
        try:
            return Path(walk).expanduser().open("rb")
        except OSError as error:
            raise InputError(f"cannot read {walk}: {error.strerror}", "walk") from error

    def _download_walk(self, session_id: str, path: Path, query: dict[str, Any]) -> None:
        walk = self._call_patiently("GET", f"/v1/sessions/{session_id}/walk", params=query)
        with whole_file(path) as unfinished:
            unfinished.write_bytes(walk.content)

    def _model(self) -> dict[str, Any]:
        return self._call("GET", "/v1/models").json()["data"][0]

    def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise ConnectionError(f"no answer from {self._url}: {error}") from error
        if response.is_success:
            return response
        try:
            failure = as_exception(response.json()["error"])
        except (ValueError, LookupError, TypeError):  # a proxy's page, or another program altogether
            if response.status_code == 413:
                raise InputError(f"the request is larger than a proxy at {self._url} allows (status 413)") from None
            raise ConnectionError(f"{response.url} answered with status {response.status_code}") from None
        if response.status_code in (429, 503):
            raise TryAgain(str(failure), response.status_code == 429, response.headers.get("Retry-After", ""))
        raise failure

    def _call_patiently(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Wait for as long as the server is full, and for up to `OUTAGE_S` while it is away."""
        deadline = time.monotonic() + OUTAGE_S
        while True:
            try:
                return self._call(method, path, **options)
            except TryAgain as refusal:
                wait_s, reason = refusal.wait_s, str(refusal)
                if refusal.is_full:
                    deadline = time.monotonic() + wait_s + OUTAGE_S
            except ConnectionError as error:
                wait_s, reason = POLL_S, str(error)
            if time.monotonic() > deadline:
                raise ConnectionError(f"gave up after {OUTAGE_S} s: {reason}")
            time.sleep(wait_s)
