"""The two ways to make a batch's clips: with an `Engine`, or with a `Client` of a server."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from worldreel.api import Engine
from worldreel.client import Client
from worldreel.engine.checkpoints.provenance import Provenance
from worldreel.engine.config import EngineConfig, PresetOptions
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.course import make_course
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.replay import Replay
from worldreel.engine.inputs.request import Request
from worldreel.engine.shapes import parse_size
from worldreel.server.config import ServerConfig
from worldreel.server.intake.option_fields import uploaded_walks
from worldreel.server.intake.params import MAX_STREAM_FRAMES
from worldreel.tools.batch.lines import IMAGE, Line
from worldreel.tools.batch.records import Setup, released_local_identity
from worldreel.video import save_mp4, save_video


@dataclass(frozen=True)
class Made:
    """What a clip's walk does not say about it."""

    prompt: str
    prompts: list[dict[str, Any]]
    camera: str | None
    warnings: list[str]


class Maker(Protocol):
    setup: Setup

    def check(self, line: Line) -> int:
        """The number of frames that the line asks for. Raises `InputError` if it cannot be made."""

    def start(self) -> None:
        """A failure here is no clip's fault, and ends the batch."""

    def make(self, line: Line, video: Path, walk: Path) -> Made:
        """Save the line's video, and its walk without latents."""

    def close(self) -> None: ...


class LocalMaker:
    def __init__(self, config: EngineConfig) -> None:
        self._engine = Engine(**config.model_dump())
        self._spec = self._engine._engine.spec
        self._config = ServerConfig.model_construct(**vars(config), max_frames=MAX_STREAM_FRAMES)
        self.setup = Setup(
            provenance=asdict(Provenance.of(config, self._spec)),
            max_size=str(config.largest),
            chunk_frames=self._spec.preset.chunk_frames,
            released_identity=released_local_identity(config, self._spec),
        )

    def check(self, line: Line) -> int:
        return self._request(line).frames or 0

    def start(self) -> None:
        self._engine._engine.start()

    def make(self, line: Line, video: Path, walk: Path) -> Made:
        request = self._request(line)
        with self._engine._open(request) as stream:
            save_video(video, (chunk.frames for chunk in stream), request.options.fps)
            stream.save(walk, latents=False)
        return Made(request.prompt.text, list(stream.prompts), request.camera, list(request.warnings))

    def close(self) -> None:
        self._engine.close()

    def _request(self, line: Line) -> Request:
        params, files = line.with_prompt(self._spec.default_prompt)
        return params.to_request(self._config, self._spec, files, IMAGE, False, uploaded_walks(files))


class ServerMaker:
    def __init__(self, url: str, api_key: str | None, preset: PresetOptions) -> None:
        """`preset` has the command's flags, which hold for the lines that give none of their own."""
        self._client = Client(url, api_key)
        self._model = model = self._client._model()
        self._preset = preset.model_dump(include=set(PresetOptions.model_fields), exclude_none=True, by_alias=True)
        self.setup = Setup(
            # An older server says no more of itself than the model's name and fingerprint.
            provenance=model.get("provenance") or {"model": model["id"], "fingerprint": model.get("fingerprint")},
            max_size=model["max_size"],
            chunk_frames=self._preset.get("chunk_frames", model["chunk_frames"]),
            released_identity=f"{model['id']} {model.get('fingerprint')} {self._preset}",
            preset_flags=self._preset,
            through_mp4=True,
        )

    def check(self, line: Line) -> int:
        """All that needs no model. What the server refuses besides fails that clip alone."""
        _, files = line.request
        if IMAGE in files:
            read_image(files[IMAGE], IMAGE)
        options = line.options(self.setup.chunk_frames)
        if options.size and parse_size(options.size).area > parse_size(self.setup.max_size).area:
            raise InputError(f"{options.size} has a larger area than the limit, {self.setup.max_size}", "size")
        if options.replay is not None:
            options = Replay(options, options.replay).options()
        walk = options.walk and options.walk.cut(options.at)
        chunk_frames = walk.origin.preset.chunk_frames if walk else options.chunk_frames or self.setup.chunk_frames
        _, frames, _ = make_course(options, chunk_frames, walk, endless=False)
        return frames or 0

    def start(self) -> None:
        """The server has started itself."""

    def make(self, line: Line, video: Path, walk: Path) -> Made:
        params, files = line.with_prompt(self._model["default_prompt"])
        fields = self._preset | params.model_dump(exclude_defaults=True)
        form = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
        try:
            return self._fetch(form, files, video, walk)
        except ConnectionError:  # the replica that had the clip may be gone, and another makes the same one
            return self._fetch(form, files, video, walk)

    def close(self) -> None:
        self._client.close()

    def _fetch(self, form: dict[str, str], files: dict[str, bytes], video: Path, walk: Path) -> Made:
        with self._client._queued_clip(form, files, wait_for_room=True) as clip:
            mp4 = self._client._wait_for_mp4(clip)
            self._client._download_walk(clip["id"], walk, {"latents": False})
        save_mp4(video, mp4)
        return Made(clip["prompt"], clip["prompts"], clip["camera"], clip["warnings"])
