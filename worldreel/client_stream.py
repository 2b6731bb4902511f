"""A live stream from a server."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.sync.client import connect

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.prompt import check_prompt
from worldreel.engine.shapes import parse_size
from worldreel.stream import Chunk, Stream

INPUT_CODES = {"invalid_request", "interaction_failed", "too_large", "invalid_api_key"}


def as_exception(error: dict[str, Any]) -> Exception:
    """A server's error, in its own words."""
    if error["code"] not in INPUT_CODES:
        return GenerationError(error["message"])
    return InputError(error["message"].removeprefix(f"{error['param']}: "), error["param"])


@dataclass(frozen=True)
class Remote:
    """What a stream needs of its `Client`."""

    url: str
    headers: dict[str, str]
    model: dict[str, Any]
    download_walk: Callable[[str, Path, dict[str, Any]], None]


class ClientStream(Stream):
    """The server makes each chunk when it is asked for, or with `prefetch` one ahead."""

    _index: int  # of the chunk that comes next

    def __init__(
        self, remote: Remote, start: dict[str, Any], prefetch: bool, source: "ClientStream | None" = None
    ) -> None:
        self._remote, self._start, self._prefetch = remote, start, prefetch
        self._has_camera, self._fps = remote.model["takes_camera"], start["fps"]
        self._resources, self._ended = ExitStack(), False
        self._session_id: str | None = None
        self._asked = 0  # chunks that have been asked for, and not yet taken
        address = f"ws{remote.url.removeprefix('http')}/v1/realtime/video"
        try:
            options: dict[str, Any] = {"max_size": None, "max_queue": None, "compression": None}
            self._socket = self._resources.enter_context(connect(address, additional_headers=remote.headers, **options))
        except InvalidHandshake as error:
            raise ConnectionError(f"no stream from {address}: {error}") from error
        with self._closed_on_failure():
            self._send("session.start", **start, format="raw", lockstep=True)
            if source is None:
                self._begin(self._receive("video.start"))
                return
            # A fork does not wait for a slot here, since its source may hold the only one.
            self.seed, self.size, self.num_frames = source.seed, source.size, None
            self._chunk_frames, self._index = source._chunk_frames, source._index
            if (reply := self._receive("video.start", "session.queued"))["type"] == "video.start":
                self._begin(reply)

    def set_prompt(self, prompt: str) -> None:
        self._send("session.interaction", interaction={"event": {"prompt": check_prompt(prompt)}})

    def fork(self) -> Stream:
        start = {name: self._start[name] for name in ("fps", "speed") if name in self._start}
        return ClientStream(self._remote, start | {"walk": self._walk_id, "at": self._index}, self._prefetch, self)

    def close(self) -> None:
        self._ended = True
        self._resources.close()

    @property
    def _walk_id(self) -> str:
        return self._session_id or self._start["walk"]

    def _begin(self, started: dict[str, Any]) -> None:
        for warning in started["warnings"]:
            warnings.warn(warning, stacklevel=4)
        self._session_id, self._index = started["session_id"], started["first_chunk_index"]
        self.seed, self.size = started["seed"], parse_size((started["width"], started["height"]))
        self.prompts = tuple(started.get("prompts", ()))
        self.num_frames, self._chunk_frames = started["num_frames"], started["preset"]["chunk_frames"]

    def _next(self, action: list[str] | np.ndarray | None) -> Chunk:
        if action is not None and self._prefetch:
            raise InputError("the server has already begun the next chunk; use hold, or no prefetch", "action")
        if self._ended:
            raise StopIteration
        with self._closed_on_failure():
            if self._session_id is None:
                self._begin(self._receive("video.start"))
            if not self._asked:
                self._ask(action)
            metadata = self._receive("video.chunk_metadata")
            data = self._socket.recv(decode=False)
            self._asked, self._index = 0, metadata["generation_chunk_index"] + 1
            if self._prefetch:
                self._ask(None)
        frames = np.frombuffer(data, np.uint8).reshape(-1, self.size[1], self.size[0], 3)
        return Chunk(self._index - 1, frames, metadata["ledger"], np.array(metadata["poses"]))

    def _ask(self, action: list[str] | np.ndarray | None) -> None:
        given = {"motions": action.tolist()} if isinstance(action, np.ndarray) else {"actions": action}
        self._send("session.step", **({} if action is None else given))
        self._asked = 1

    def _hold(self, keys: str) -> None:
        camera = {"mode": "keys", "data": {"actions": list(keys)}}
        self._send("session.interaction", interaction={"event": {"multi_modal_data": {"camera": camera}}})

    def _save_walk(self, path: Path, latents: bool) -> None:
        self._remote.download_walk(self._walk_id, path, {"at": self._index, "latents": latents})

    def _send(self, kind: str, /, **fields: Any) -> None:
        with suppress(ConnectionClosed):  # the messages still to be read say why
            self._socket.send(json.dumps({"type": kind, **fields}, ensure_ascii=False, default=np.generic.item))

    def _receive(self, *kinds: str) -> dict[str, Any]:
        while (message := json.loads(self._socket.recv()))["type"] not in kinds:
            if message["type"] == "error":
                raise as_exception(message)
            if message["type"] == "session.done":
                raise StopIteration
            if message["type"] == "session.interaction.queued":
                for warning in message.get("warnings", ()):
                    warnings.warn(warning, stacklevel=4)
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
