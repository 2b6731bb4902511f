"""A live stream from a server."""

import base64
import json
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidHandshake
from websockets.sync.client import connect

from worldreel.arguments import fork_fields
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.options import RequestOptions
from worldreel.engine.inputs.prompt import check_prompt
from worldreel.engine.inputs.walk_file import load_walk, save_walk
from worldreel.engine.shapes import parse_size
from worldreel.stream import Chunk, Stream

INPUT_CODES = {"invalid_request", "interaction_failed", "too_large", "invalid_api_key"}
PASSING_CODES = {"shutting_down", "queue_full", "storage_unavailable"}  # after these, a resume may work a little later
RESUME_S, RETRY_S = 60, 0.25  # how long a lost server is waited for, and how often it is tried

Message = dict[str, Any]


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


class Interrupted(Exception):
    """The server is stopping, or has no room yet for a stream that it still knows."""


class InputLog:
    """What a resumed stream must send again. A server that loses a connection lets go of the keys and of any steps."""

    def __init__(self) -> None:
        self._held: Message | None = None  # the keys of the latest chunk that the server has begun
        self._later: list[Message] = []  # all that was sent after that chunk's step, with at most one more step

    def add(self, message: Message) -> None:
        self._later.append(message)

    def step_taken(self) -> None:
        while any(message["type"] == "session.step" for message in self._later):
            message = self._later.pop(0)
            if _moves(message):
                self._held = None if message["type"] == "session.step" else message

    def to_send_again(self) -> list[Message]:
        if self._held is None or any(map(_moves, self._later)):
            return self._later
        return [self._held, *self._later]


def _moves(message: Message) -> bool:
    event = message.get("interaction", {}).get("event", {})
    return "actions" in message or "motions" in message or "multi_modal_data" in event


def _latents(metadata: Message) -> np.ndarray | None:
    sent = metadata.get("latents")
    return sent and np.frombuffer(base64.b64decode(sent["data"]), "<f4").reshape(sent["shape"])


class ClientStream(Stream):
    """The server makes each chunk when it is asked for, or with `prefetch` one ahead. A lost connection is resumed."""

    _index: int  # of the chunk that comes next
    _next_frame: int

    def __init__(
        self, remote: Remote, start: dict[str, Any], prefetch: bool, source: "ClientStream | None" = None
    ) -> None:
        self._remote, self._start, self._prefetch = remote, start, prefetch
        self._has_camera, self._fps = remote.model["takes_camera"], start["fps"]
        self._resources, self._ended = ExitStack(), False
        self._session_id: str | None = None
        self._resume_token: str | None = None
        self._asked = "repeat_last_chunk" in start  # for a chunk that has not been taken yet
        self._input, self._input_lock = InputLog(), threading.RLock()
        self._connect()
        with self._closed_on_failure():
            self._send_start()
            if source is None:
                self._begin(self._receive("video.start"))
                return
            # A fork does not wait for a slot here. It takes its source's, if it must, when it is first stepped.
            self.seed, self.size, self.num_frames = start.get("seed", source.seed), source.size, None
            self._chunk_frames, self._index = source._chunk_frames, source._index
            if (reply := self._receive("video.start", "session.queued"))["type"] == "video.start":
                self._begin(reply)

    def set_prompt(self, prompt: str) -> None:
        self._send_input({"type": "session.interaction", "interaction": {"event": {"prompt": check_prompt(prompt)}}})

    def fork(self, seed: int | None = None) -> Stream:
        start = fork_fields(self._start) | {"walk": self._walk_id, "at": self._index}
        start |= RequestOptions.checked(seed=self._unrecorded_seed if seed is None else seed).given()
        return ClientStream(self._remote, start, self._prefetch, self)

    def close(self) -> None:
        self._ended = True
        self._send({"type": "session.stop"})  # or the server would keep the stream for a resume
        self._resources.close()

    @property
    def _walk_id(self) -> str:
        return self._session_id or self._start["walk"]

    @property
    def _unrecorded_seed(self) -> int | None:
        """A fork that still waits for a slot has only its source's walk, which lacks the fork's own seed."""
        return self._start.get("seed") if self._session_id is None else None

    def _connect(self) -> None:
        address = f"ws{self._remote.url.removeprefix('http')}/v1/realtime/video"
        options: dict[str, Any] = {"max_size": None, "max_queue": None, "compression": None}
        self._resources.close()
        try:
            socket = connect(address, additional_headers=self._remote.headers, **options)
            self._socket = self._resources.enter_context(socket)
        except InvalidHandshake as error:
            raise ConnectionError(f"no stream from {address}: {error}") from error

    def _send_start(self) -> None:
        delivery = {"format": "raw", "lockstep": True, "resumable": True}
        if "latent_channels" in self._remote.model:  # an older server says nothing of latents, and sends none
            delivery["latents"] = True
        self._send({"type": "session.start", **self._start, **delivery})

    def _begin(self, started: Message) -> None:
        for warning in started["warnings"]:
            warnings.warn(warning, stacklevel=4)
        self._session_id, self._resume_token = started["session_id"], started["resume_token"]
        self._index, self._next_frame = started["first_chunk_index"], started["first_frame"]
        self.seed, self.size = started["seed"], parse_size((started["width"], started["height"]))
        self.prompts = tuple(started.get("prompts", ()))
        self.num_frames, self._chunk_frames = started["num_frames"], started["preset"]["chunk_frames"]

    def _next(self, action: list[str] | np.ndarray | None) -> Chunk:
        if action is not None and self._prefetch:
            raise InputError("the server has already begun the next chunk; use hold, or no prefetch", "action")
        if self._ended:
            raise StopIteration
        with self._closed_on_failure():
            if not self._asked:
                self._ask(action)
            chunk = None
            while chunk is None:
                try:
                    chunk = self._receive_chunk()
                except (ConnectionClosed, Interrupted) as loss:
                    self._resume(loss)
            if self._prefetch:
                self._ask(None)
            return chunk

    def _ask_ahead(self, action: list[str] | np.ndarray) -> None:
        if not self._asked:
            self._ask(action)

    def _ask(self, action: list[str] | np.ndarray | None) -> None:
        given = {"motions": action.tolist()} if isinstance(action, np.ndarray) else {"actions": action}
        self._send_input({"type": "session.step", **({} if action is None else given)})
        self._asked = True

    def _receive_chunk(self) -> Chunk:
        if self._session_id is None:
            self._begin(self._receive("video.start"))
        metadata = self._receive("video.chunk_metadata")
        frames = np.frombuffer(self._socket.recv(decode=False), np.uint8).reshape(-1, self.size[1], self.size[0], 3)
        index = metadata["generation_chunk_index"]
        self._asked, self._index, self._next_frame = False, index + 1, metadata["first_frame"] + len(frames)
        with self._input_lock:
            self._input.step_taken()
        return Chunk(index, frames, metadata["ledger"], np.array(metadata["poses"]), _latents(metadata))

    def _resume(self, loss: Exception) -> None:
        """Raises `loss` if the server does not come back in time, or no longer has the stream."""
        deadline = time.monotonic() + RESUME_S
        while not self._ended and time.monotonic() < deadline:
            try:
                return self._reconnect()
            except (OSError, ConnectionClosed, Interrupted):
                time.sleep(RETRY_S)
            except GenerationError as refusal:
                raise loss from refusal
        raise StopIteration if self._ended else loss

    def _reconnect(self) -> None:
        with self._input_lock:  # input from other threads waits, so that it keeps its order
            self._connect()
            if self._resume_token is None:  # a fork that was still waiting for its slot
                self._send_start()
            else:
                resume = {"resume_token": self._resume_token, "keep_token": True, "received_frames": self._next_frame}
                self._send({"type": "session.resume", **resume})
                next_step = self._receive("video.start").get("next_step_chunk_index")
                if next_step is None:
                    raise GenerationError("this version of the server does not say which steps it has taken")
                if next_step > self._index:
                    self._input.step_taken()
            for message in self._input.to_send_again():
                self._send(message)

    def _hold(self, keys: str) -> None:
        event = {"multi_modal_data": {"camera": {"mode": "keys", "data": {"actions": list(keys)}}}}
        self._send_input({"type": "session.interaction", "interaction": {"event": event}})

    def _save_walk(self, path: Path, latents: bool) -> None:
        self._remote.download_walk(self._walk_id, path, {"at": self._index, "latents": latents})
        if self._unrecorded_seed is not None:
            walk = load_walk(path)
            walk.reseed(self._unrecorded_seed)
            save_walk(path, walk, latents)

    def _send_input(self, message: Message) -> None:
        with self._input_lock:
            self._input.add(message)
            self._send(message)

    def _send(self, message: Message) -> None:
        with suppress(ConnectionClosed):  # the messages still to be read say why
            self._socket.send(json.dumps(message, ensure_ascii=False, default=np.generic.item))

    def _receive(self, *kinds: str) -> Message:
        while (message := json.loads(self._socket.recv()))["type"] not in kinds:
            if message["type"] == "error" and message["code"] in PASSING_CODES:
                raise Interrupted(message["message"])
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
            if isinstance(error, Interrupted):
                raise GenerationError(str(error)) from None
            raise
