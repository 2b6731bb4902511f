"""Where the streams of Gymnasium's environments come from: one engine in this program, or a server."""

import secrets
import tempfile
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from worldreel.arguments import ImageLike, Keywords
from worldreel.client import Client
from worldreel.client_stream import ClientStream
from worldreel.engine.config import PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import load_walk
from worldreel.stream import Stream

# On a server, all of this program's environments take slots from each other, since one thread may be stepping them.
GROUP = secrets.token_hex(16)


class Worlds(ABC):
    """All its streams have one size and one length of chunk, and take slots from each other."""

    def __init__(self, start: Keywords, first: Stream, keys_only: bool) -> None:
        """`start` is how a new world begins. `first` has been opened with it, to check it and to learn the size."""
        self._start, self.keys_only = start, keys_only
        self.size, self.chunk_frames = first.size, first._chunk_frames

    def begin(self, seed: int, changes: Keywords) -> Stream:
        return self._open({**self._start, **changes, "size": self.size, "seed": seed})

    def go_on(self, walk: Walk, seed: int | None, repeat_last_chunk: bool = False) -> Stream:
        """From the walk's end. A walk of another size or length of chunk is refused."""
        keywords = {"walk": walk, "seed": seed, "size": self.size, "chunk_frames": self.chunk_frames}
        return self._open(keywords, repeat_last_chunk and walk.chunks > 0)

    def keep_state(self, source: Stream | Walk) -> Stream | None:
        """An idle stream. While it is open, the state at which it stands is kept, and going back there is a copy."""
        return None

    @abstractmethod
    def walk_of(self, stream: Stream) -> Walk: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _open(self, keywords: Keywords, repeat_last_chunk: bool = False) -> Stream: ...


class EngineWorlds(Worlds):
    def __init__(self, start: Keywords, engine_options: dict[str, Any]) -> None:
        from worldreel.api import Engine  # which needs modules that a client's machine may lack

        self._engine = Engine(**engine_options)
        with self._engine.stream(**start) as first:  # nothing is made yet
            super().__init__(start, first, keys_only=self._engine._engine.spec.dit.keys)

    def keep_state(self, source: Stream | Walk) -> Stream:
        return source.fork() if isinstance(source, Stream) else self.go_on(source, seed=None)

    def walk_of(self, stream: Any) -> Walk:
        return stream._session.walk.cut()

    def close(self) -> None:
        self._engine.close()

    def _open(self, keywords: Keywords, repeat_last_chunk: bool = False) -> Stream:
        request = self._engine._request(keywords, endless=True)
        return self._engine._open(replace(request, shown_from=request.shown_from - repeat_last_chunk))


class ServerWorlds(Worlds):
    """A snapshot holds nothing on the server, so it cannot expire there, and going back to one is a restore."""

    def __init__(self, start: Keywords, client: Client) -> None:
        self._client = client
        with self._open(start) as first:
            super().__init__(start, first, keys_only=client._model().get("input") == "keys")

    def walk_of(self, stream: Stream) -> Walk:
        with tempfile.TemporaryDirectory() as folder:
            stream.save(file := Path(folder, "snapshot.walk"))
            return load_walk(file)

    def close(self) -> None:
        self._client.close()

    def _open(self, keywords: Keywords, repeat_last_chunk: bool = False) -> Stream:
        remote, start = self._client._stream_start(keywords)
        start |= {"group": GROUP} | ({"repeat_last_chunk": True} if repeat_last_chunk else {})
        return ClientStream(remote, start, prefetch=False)


def open_worlds(
    prompt: str | None = None,
    image: ImageLike | None = None,
    size: str | tuple[int, int] | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    references: Any = None,
    **engine_options: Any,
) -> Worlds:
    start = {"prompt": prompt, "image": image, "size": size, "references": references}
    if base_url is None:
        if api_key is not None:
            raise InputError("goes with base_url", "api_key")
        return EngineWorlds(start, engine_options)
    if unusable := engine_options.keys() - PresetOptions.model_fields.keys():
        raise InputError("does not go with base_url: the server has its own", min(unusable))
    return ServerWorlds(start | engine_options, Client(base_url, api_key))
