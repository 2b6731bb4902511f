"""The two ways to make a batch's clips: on ranks of its own, or on a server."""

import io
import json
import time
from pathlib import Path

import httpx
import numpy as np

from worldreel.arguments import FIELD_NAMES
from worldreel.client import OUTAGE_S, Client
from worldreel.client_stream import as_exception
from worldreel.engine.config import EngineConfig, PresetOptions
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.camera import poses_at
from worldreel.engine.inputs.controls import Controls, Script
from worldreel.engine.inputs.course import Course, Direction, make_course
from worldreel.engine.inputs.image import read_image
from worldreel.engine.inputs.prompt import Prompt, check_prompt
from worldreel.engine.inputs.request import Request
from worldreel.engine.inputs.walk import Walk
from worldreel.engine.inputs.walk_file import read_walk
from worldreel.engine.shapes import Size, latent_frames, parse_size
from worldreel.server.config import ServerConfig
from worldreel.server.intake.params import VideoParams
from worldreel.server.intake.sources import Sources
from worldreel.server.video.outputs import open_writer
from worldreel.tools.batch.lines import IMAGE, Line
from worldreel.tools.batch.run import Record
from worldreel.video import save_mp4

TOLD = ("seed", "warnings", "camera", "intrinsics")  # what only the model's side knows
AWAY = (502, 503, 504)  # a server that is stopping, or a router with no replica


class LocalMaker:
    def __init__(self, config: EngineConfig) -> None:
        self._engine = LocalEngine(config)
        self._config = ServerConfig.model_construct(**vars(config), max_frames=10**9)
        spec, results = self._engine.spec, config.model_dump(include={"precision", "fp8_attention", "decoder"})
        self.identity = f"{spec.fingerprint} {spec.preset} {results} {config.max_size}"

    def check(self, line: Line) -> None:
        self._request(line)

    def start(self) -> None:
        self._engine.start()

    def make(self, line: Line, video: Path) -> Record:
        request = self._request(line)
        with open_writer(video, request.size, line.params.fps) as writer:
            for chunk in self._engine.stream(Session(request)):
                writer.write(chunk.frames)
        told = request.report() | {"seed": request.seed, "prompt": request.prompt.text, "warnings": request.warnings}
        shot = request.course, writer.frames, request.preset.chunk_frames, request.walk
        return _record(line, told, request.size, *shot)

    def close(self) -> None:
        self._engine.close()

    def _request(self, line: Line) -> Request:
        params, files = _with_prompt(line, self._engine.spec.default_prompt)
        return params.to_request(self._config, self._engine.spec, files, IMAGE, False, _walk(files))


class ServerMaker(Client):
    """Uses the route that waits: a router then sees how busy each replica is, and a killed batch leaves no job."""

    def __init__(self, url: str, api_key: str | None, preset: PresetOptions) -> None:
        super().__init__(url, api_key)
        self._http = httpx.Client(base_url=self._url, headers=self._headers, limits=httpx.Limits(max_connections=None))
        self._info = self._model()
        given = preset.model_dump(include=set(PresetOptions.model_fields), exclude_none=True)
        self._defaults = {FIELD_NAMES.get(name, name): value for name, value in given.items()}
        self.identity = f"{self._info['id']} {self._info.get('fingerprint')} {self._defaults}"

    def check(self, line: Line) -> None:
        """All that needs no model. What the server refuses besides fails that clip alone."""
        params, files = _with_prompt(line, self._info["default_prompt"])
        if params.prompt is not None:
            check_prompt(params.prompt)
        if IMAGE in files:
            read_image(files[IMAGE], IMAGE)
        if (size := params.chosen_size()) and size.area > parse_size(self._info["max_size"]).area:
            raise InputError(f"{size} has a larger area than the limit, {self._info['max_size']}", "size")
        self._shot(line)

    def start(self) -> None:
        """The server has started itself."""

    def make(self, line: Line, video: Path) -> Record:
        params, files = _with_prompt(line, self._info["default_prompt"])
        course, frames, chunk_frames, walk = self._shot(line)
        fields = self._defaults | params.model_dump(exclude_defaults=True)
        form = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
        reply = self._post_patiently(form, files)
        save_mp4(video, reply.content)
        told = {name: json.loads(reply.headers[f"X-{name}"]) for name in TOLD}
        told["prompt"] = params.prompt or (walk.prompt.text if walk else course.prompts[0].prompt)
        return _record(line, told, parse_size(reply.headers["X-Size"]), course, frames, chunk_frames, walk)

    def _shot(self, line: Line) -> tuple[Course, int, int, Walk | None]:
        params, files = line.request
        if walk := _walk(files):
            walk = walk.cut(params.at)
        default = self._defaults.get("chunk_frames", self._info["chunk_frames"])
        chunk_frames = walk.origin.preset.chunk_frames if walk else params.chunk_frames or default
        direction = params.direction(Sources(ServerConfig.model_construct()), files, chunk_frames)
        course, frames, _ = make_course(Direction(**direction), chunk_frames, walk, endless=False)
        assert frames is not None
        return course, frames, chunk_frames, walk

    def _post_patiently(self, form: dict[str, str], files: dict[str, bytes]) -> httpx.Response:
        """A clip is the same whenever and wherever it is made, so it can always be asked for again."""
        away_since = None
        while True:
            try:
                reply = self._http.post(
                    "/v1/videos/sync", data=form, files=files, timeout=httpx.Timeout(120, read=None)
                )
            except httpx.TransportError as error:
                reply = httpx.Response(503, text=str(error))
            if reply.is_success:
                return reply
            if reply.status_code == 429:
                away_since = None
            elif reply.status_code not in AWAY:
                raise _refusal(reply)
            elif time.monotonic() - (away_since := away_since or time.monotonic()) > OUTAGE_S:
                raise ConnectionError(f"no answer from {self._url} for {OUTAGE_S} s; run the batch again to go on")
            wait = reply.headers.get("Retry-After", "")
            time.sleep(min(int(wait), OUTAGE_S) if wait.isdecimal() else 1)


def _refusal(reply: httpx.Response) -> Exception:
    try:
        return as_exception(reply.json()["error"])
    except (ValueError, LookupError, TypeError):  # a proxy's page
        return GenerationError(f"the server answered with status {reply.status_code}")


def _with_prompt(line: Line, default: str | None) -> tuple[VideoParams, dict[str, bytes]]:
    """Unlike a request, a line may leave its prompt to the model."""
    params, files = line.request
    if params.prompt is None and "walk" not in files:
        params = params.model_copy(update={"prompt": default})
    return params, files


def _walk(files: dict[str, bytes]) -> Walk | None:
    return read_walk(io.BytesIO(files["walk"])) if "walk" in files else None


def _record(
    line: Line, told: Record, size: Size, course: Course, frames: int, chunk_frames: int, walk: Walk | None
) -> Record:
    """Its camera is in the form that `trajectory` reads."""
    poses = [pose for stride in walk.strides.values() for pose in stride.poses] if walk else []
    start = (walk.chunks, walk.pose) if walk else (0, None)
    controls = Controls(Prompt("", ()), Script(course.move(), course.speed), chunk_frames, *start)
    while len(poses) < latent_frames(frames):
        poses += controls.sample(0).poses
    return {name: told[name] for name in ("prompt", *TOLD)} | {
        "prompts": [timed._asdict() for timed in course.prompts],
        "num_frames": frames,
        "fps": line.params.fps,
        "size": list(size),
        "poses": (poses_at(np.stack(poses), np.arange(frames) / 4).round(9) + 0.0).tolist(),
    }
