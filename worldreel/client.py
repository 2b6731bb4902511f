"""`Client`: clips, live streams and the ledger from a running server."""

import base64
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self, Unpack

import httpx

from worldreel.arguments import ImageLike, Shot, image_bytes, request_fields
from worldreel.client_stream import ClientStream, Remote, as_exception
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.files import whole_file
from worldreel.engine.inputs.timing import DEFAULT_FPS
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.shapes import parse_size
from worldreel.stream import Stream
from worldreel.video import save_mp4, video_tag

POLL_S = 0.25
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


class Client:
    def __init__(self, base_url: str, api_key: str | None = None) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise InputError("must start with http:// or https://", "base_url")
        self._url = base_url.rstrip("/").removesuffix("/v1")  # OpenAI's SDK has its users add that
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = httpx.Client(base_url=self._url, headers=self._headers, timeout=120)

    def clip(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        *,
        fps: int = DEFAULT_FPS,
        progress: Callable[[int], object] | None = None,
        **shot: Unpack[Shot],
    ) -> Clip:
        """Wait for an MP4. `progress` is called with each new percentage. Nothing is left on the server."""
        return self._clip(prompt, image, shot, fps, progress)

    def stream(
        self,
        prompt: str | None = None,
        image: ImageLike | None = None,
        *,
        fps: int = DEFAULT_FPS,
        prefetch: bool = False,
        **shot: Unpack[Shot],
    ) -> Stream:
        """Endless, unless `frames` or `actions` gives it a length. With `prefetch`, the server keeps a chunk ahead."""
        model = self._model()
        start = self._fields(model, prompt, shot, fps)
        if image is not None:
            start["image_reference"] = {"image_url": f"data:;base64,{base64.b64encode(image_bytes(image)).decode()}"}
        return ClientStream(Remote(self._url, self._headers, model, self._download_walk), start, prefetch)

    def ledger(self) -> dict[str, Any]:
        """The steady-state report of what the server has made since it started."""
        return self._call("GET", "/v1/ledger").json()

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _clip(
        self,
        prompt: str | None,
        image: ImageLike | None,
        shot: Shot,
        fps: int,
        progress: Callable[[int], object] | None,
        walk_to: Path | None = None,
    ) -> Clip:
        fields = self._fields(self._model(), prompt, shot, fps)
        files = {} if image is None else {"input_reference": image_bytes(image)}
        video = self._call("POST", "/v1/videos", data=fields, files=files).json()
        path, reported = f"/v1/videos/{video['id']}", None
        try:
            for warning in video["warnings"]:
                warnings.warn(warning, stacklevel=3)
            while True:
                if progress is not None and video["progress"] != reported:
                    progress(reported := video["progress"])
                if video["status"] == "failed":
                    raise GenerationError(video["error"]["message"])
                if video["status"] == "completed":
                    mp4 = self._get_patiently(f"{path}/content").content
                    if walk_to is not None:
                        self._download_walk(video["id"], walk_to, {})
                    size, prompts = parse_size(video["size"]), tuple(video["prompts"])
                    return Clip(video["id"], mp4, video["seed"], size, video["num_frames"], prompts)
                time.sleep(POLL_S)
                video = self._get_patiently(path).json()
        finally:
            with suppress(httpx.HTTPError):
                self._http.delete(path, timeout=5)

    def _fields(self, model: dict[str, Any], prompt: str | None, shot: Shot, fps: int) -> dict[str, Any]:
        walk = shot.get("walk")
        fields = request_fields(model["default_prompt"] if prompt is None and walk is None else prompt, shot)
        return fields | {"fps": fps} | ({} if walk is None else {"walk": self._upload_walk(walk)})

    def _upload_walk(self, walk: str | PathLike | Walk) -> str:
        if isinstance(walk, Walk):
            raise InputError("must be a .walk file", "walk")
        try:
            file = Path(walk).expanduser().open("rb")
        except OSError as error:
            raise InputError(f"cannot read {walk}: {error.strerror}", "walk") from error
        with file:
            return self._call("POST", "/v1/sessions", content=file).json()["id"]

    def _download_walk(self, session_id: str, path: Path, query: dict[str, Any]) -> None:
        with whole_file(path) as partial:
            partial.write_bytes(self._call("GET", f"/v1/sessions/{session_id}/walk", params=query).content)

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
            failure = ConnectionError(f"{response.url} answered with status {response.status_code}")
        raise failure

    def _get_patiently(self, path: str) -> httpx.Response:
        deadline = time.monotonic() + OUTAGE_S
        while time.monotonic() < deadline:
            with suppress(ConnectionError):
                return self._call("GET", path)
            time.sleep(POLL_S)
        return self._call("GET", path)
