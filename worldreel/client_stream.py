"""A live stream from a server, shaped like `Engine`'s."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.sync.client import connect

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.keys import held_keys
from worldreel.engine.inputs.prompt import check_prompt
from worldreel.engine.shapes import parse_size
from worldreel.stream import Chunk, Stream

INPUT_CODES = {"invalid_request", "interaction_failed", "too_large", "invalid_api_key"}


def as_exception(error: dict[str, Any]) -> Exception:
    """A server's error, in its own words."""
    if error["code"] not in INPUT_CODES:
        return GenerationError(error["message"])
    return InputError(error["message"].removeprefix(f"{error['param']}: "), error["param"])


class ClientStream(Stream):
    def __init__(
        self, url: str, headers: dict[str, str], start: dict[str, Any], model: dict[str, Any], prefetch: bool
    ) -> None:
        self._has_camera, self._prefetch = model["takes_camera"], prefetch
        self._played = 0  # frames that the caller is done with
        self._resources, self._ended = ExitStack(), False
        # The server makes a chunk only when the reported playhead allows it, so input never waits behind a backlog.
        lead_ms = 1000 * 2 * 4 * model["chunk_frames"] / max(start["fps"], 1) if prefetch else 1
        pacing = {"max_lead_ms": lead_ms, "idle_timeout_s": 600}
        address = f"ws{url.removeprefix('http')}/v1/realtime/video"
        try:
            socket = connect(address, additional_headers=headers, max_size=None, max_queue=None, compression=None)
            self._socket = self._resources.enter_context(socket)
        except InvalidHandshake as error:
            raise ConnectionError(f"no stream from {address}: {error}") from error
        with self._closed_on_failure():
            self._send("session.start", **start, format="raw", streaming_pacing=pacing)
            started = self._receive("video.start")
        for warning in started["warnings"]:
            warnings.warn(warning, stacklevel=3)
        self._fps: int = started["fps"]
        self.seed: int = started["seed"]
        self.size: tuple[int, int] = parse_size((started["width"], started["height"]))
        self.num_frames: int | None = started["num_frames"]

    def __next__(self) -> Chunk:
        if self._ended:
            raise StopIteration
        with self._closed_on_failure():
            if not self._prefetch:
                self._send("session.playback", position_seconds=self._played / self._fps)
            metadata = self._receive("video.chunk_metadata")
            data = self._socket.recv(decode=False)
            if self._prefetch:
                self._send("session.playback", position_seconds=self._played / self._fps)
        self._played += metadata["num_frames"]
        frames = np.frombuffer(data, np.uint8).reshape(-1, self.size[1], self.size[0], 3)
        return Chunk(metadata["generation_chunk_index"], frames, metadata["ledger"])

    def hold(self, keys: str | Sequence[str]) -> None:
        """Hold these keys, such as "wl", from the next chunk that the server starts. "" lets go."""
        if not self._has_camera:
            raise InputError("this model has no camera control", "keys")
        camera = {"mode": "keys", "data": {"actions": list(held_keys(keys, "keys"))}}
        self._send("session.interaction", interaction={"event": {"multi_modal_data": {"camera": camera}}})

    def set_prompt(self, prompt: str) -> None:
        self._send("session.interaction", interaction={"event": {"prompt": check_prompt(prompt)}})

    def close(self) -> None:
        self._ended = True
        self._resources.close()

    def _send(self, kind: str, /, **fields: Any) -> None:
        with suppress(ConnectionClosed):  # the messages still to be read say why
            self._socket.send(json.dumps({"type": kind, **fields}, ensure_ascii=False, default=np.generic.item))

    def _receive(self, kind: str) -> dict[str, Any]:
        while (message := json.loads(self._socket.recv()))["type"] != kind:
            if message["type"] == "error":
                raise as_exception(message)
            if message["type"] == "session.done":
                raise StopIteration
        return message

    @contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, ConnectionClosed):
                raise ConnectionError(f"the stream's connection was lost: {error}") from error
            raise
