"""Measuring a running server as its client. Its ledger's rows are joined with the times seen from here."""

import base64
import io
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
from PIL import Image
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.presets import Preset
from worldreel.engine.shapes import Size, parse_size, video_frames
from worldreel.tools.bench import workload
from worldreel.tools.bench.receipt import MEASURED, WARM_UP, Rows

SHORTEST_KEY_S = 0.01  # servers limit the rate of messages


def measure_server(
    url: str, api_key: str | None, size: Size | None, seed: int, chunks: int, held: bool, format: str
) -> tuple[dict[str, Any], Rows]:
    """The server's description of its run, and rows for the warm-up and for this many steady chunks."""
    with _client(url, api_key) as http:
        run = _get(http, "/v1/ledger")["run"]
    warm = Preset(**run["preset"]).first_steady_chunk
    rows = stream_rows(url, api_key, size, seed, warm + chunks, held, format)
    rows[0] |= {"load_s": run["load_s"], "compile_s": run["warm_up_s"]}
    return run, [row | {"phase": WARM_UP if row["chunk"] < warm else MEASURED} for row in rows]


def stream_rows(
    url: str, api_key: str | None, size: Size | None, seed: int, chunks: int, held: bool, format: str
) -> Rows:
    with _client(url, api_key) as http:
        model = _get(http, "/v1/models")["data"][0]
        if held and not model["takes_camera"]:
            raise InputError(f"{model['id']} has no camera control", "held_keys")
        size, frames = size or parse_size(model["native_size"] or model["max_size"]), chunks * model["chunk_frames"]
        start: dict[str, Any] = {"prompt": workload.PROMPT, "size": str(size), "seed": seed, "format": format}
        start["num_frames"] = video_frames(frames)  # a stream of known length runs flat out; an endless one is paced
        if model["takes_image"]:
            start["image_reference"] = {"image_url": _picture_url(size)}
        viewer = _Viewer(model["chunk_frames"], held, model["takes_camera"])
        address = f"ws{url.removeprefix('http').rstrip('/')}/v1/realtime/video"
        with connect(address, additional_headers=_headers(api_key), max_size=None, compression=None) as socket:
            viewer.watch(socket, start)
        rows: Rows = []
        while len(rows) < len(viewer.seen):
            page = _get(http, f"/v1/sessions/{viewer.session_id}/ledger?after={len(rows) - 1}")["data"]
            if not page or page[0]["chunk"] != len(rows):
                raise GenerationError("the server's ledger does not keep all of the stream's chunks")
            rows += page
    return [row | {"client": seen} for row, seen in zip(rows, viewer.seen, strict=True)]


@contextmanager
def _client(url: str, api_key: str | None) -> Iterator[httpx.Client]:
    if not url.startswith(("http://", "https://")):
        raise InputError(f"expected an address such as http://127.0.0.1:8000, not {url!r}", "url")
    try:
        with httpx.Client(base_url=url, headers=_headers(api_key), timeout=30) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL, WebSocketException) as error:
        raise GenerationError(f"cannot measure {url}: {error}") from error


def _headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def _get(http: httpx.Client, path: str) -> Any:
    response = http.get(path)
    if response.status_code == 401:
        raise InputError("is missing or wrong", "api_key")
    if not response.is_success or "json" not in response.headers.get("content-type", ""):
        raise GenerationError(f"{response.url} answered {response.status_code}: {response.text[:200]!r}")
    return response.json()


def _picture_url(size: Size) -> str:
    file = io.BytesIO()
    Image.fromarray(workload.picture(size)).save(file, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


class _Viewer:
    """Presses keys while it watches, and notes when each chunk has arrived whole and which keys it first shows."""

    def __init__(self, chunk_frames: int, held: bool, camera: bool) -> None:
        self.chunk_frames, self.held, self.camera = chunk_frames, held, camera
        self.session_id = ""
        self.seen: Rows = []
        self._keys_sent_s: list[float] = []
        self._started = time.monotonic()

    def _clock(self) -> float:
        return time.monotonic() - self._started

    def watch(self, socket: ClientConnection, start: dict[str, Any]) -> None:
        socket.send(json.dumps({"type": "session.start", **start}))
        if self.camera:
            self._press(socket)
        while True:
            if (wait_s := self._next_key_s() - self._clock()) <= 0:
                self._press(socket)
            try:
                message = json.loads(socket.recv(None if wait_s == math.inf else max(0, wait_s)))
            except TimeoutError:
                continue
            match message["type"]:
                case "video.start":
                    self.session_id = message["session_id"]
                case "video.chunk_metadata":
                    payload = socket.recv()
                    sent = [self._keys_sent_s[int(event)] for event in message["started_event_ids"]]
                    if message["kind"] == "media":
                        self.seen.append({"received_s": self._clock(), "bytes": len(payload), "keys_sent_s": sent})
                case "error":
                    raise GenerationError(f"the server said: {message['message']}")
                case "session.done":
                    return

    def _next_key_s(self) -> float:
        """A key for each latent frame, and out of step with the chunks, so that they fall at every point of one."""
        if self.held or not self.camera or len(self.seen) < 2:
            return math.inf
        interval_s = self.seen[-1]["received_s"] - self.seen[-2]["received_s"]
        return self._keys_sent_s[-1] + max(SHORTEST_KEY_S, interval_s / (self.chunk_frames + 0.4))

    def _press(self, socket: ClientConnection) -> None:
        index = len(self._keys_sent_s)
        camera = {"mode": "keys", "data": {"actions": list(workload.keys(index, self.held))}}
        interaction = {"event_id": str(index), "event": {"multi_modal_data": {"camera": camera}}}
        self._keys_sent_s.append(self._clock())
        with suppress(ConnectionClosed):  # the last messages are still to be read
            socket.send(json.dumps({"type": "session.interaction", "interaction": interaction}))
