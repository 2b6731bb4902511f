"""`worldreel generate`: one clip to a file."""

import logging
import secrets
from contextlib import closing
from pathlib import Path
from typing import Annotated, Self

import numpy as np
import typer
from rich.console import Console
from rich.progress import track

from worldreel.arguments import Shot, to_request
from worldreel.commands.options import SERVING_ONLY, with_options
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.local import LocalEngine
from worldreel.engine.driver.session import Session
from worldreel.engine.errors import InputError
from worldreel.engine.inputs.request import DEFAULT_FPS, MAX_FPS, Request

log = logging.getLogger("worldreel")


class NpyWriter:
    """Writes frames as they come. Like `Mp4Writer`, it leaves either a whole file or what was there before."""

    def __init__(self, path: Path, request: Request) -> None:
        self._path, self._partial = path, path.with_name(f".{secrets.token_hex(8)}.npy.part")
        self._file = self._partial.open("xb")
        shape = request.frames, request.size.height, request.size.width, 3
        np.lib.format.write_array_header_1_0(self._file, {"descr": "|u1", "fortran_order": False, "shape": shape})

    def write(self, frames: np.ndarray) -> None:
        self._file.write(frames.data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        try:
            self._file.close()
            if kind is None:
                self._partial.replace(self._path)
        finally:
            self._partial.unlink(missing_ok=True)


@with_options(EngineConfig, without=SERVING_ONLY)
def generate(
    config: EngineConfig,
    out: Annotated[Path, typer.Option(help="x.mp4, or x.npy for lossless uint8 frames (T, H, W, 3).")] = Path(
        "out.mp4"
    ),
    prompt: Annotated[str | None, typer.Option(help="What the video shows.")] = None,
    image: Annotated[Path | None, typer.Option(help="The picture it starts from.")] = None,
    size: Annotated[str | None, typer.Option(help="WIDTHxHEIGHT, in multiples of 16.")] = None,
    frames: Annotated[int | None, typer.Option(help="Video frames: as many as the camera input has, or 81.")] = None,
    seed: Annotated[int | None, typer.Option(help="Random unless given.")] = None,
    actions: Annotated[str | None, typer.Option(help='Keys for each latent frame, such as "w*6,wl*3,-*3".')] = None,
    trajectory: Annotated[Path | None, typer.Option(help="A folder with poses.npy and intrinsics.npy.")] = None,
    fps: Annotated[int | None, typer.Option(min=1, max=MAX_FPS, help="The MP4's playback rate (16).")] = None,
) -> None:
    """Make one clip, with no server."""
    out = out.expanduser()
    if out.suffix.lower() not in (".mp4", ".npy") or out.is_dir():
        raise InputError(f"must be a file that ends in .mp4 or .npy, not {out}", "out")
    as_video = out.suffix.lower() == ".mp4"
    if fps is not None and not as_video:
        raise InputError("a .npy file has no frame rate", "fps")
    shot = Shot(size=size, frames=frames, seed=seed, actions=actions, trajectory=trajectory)
    with closing(LocalEngine(config)) as engine:
        request = to_request(engine.spec, engine.largest, prompt, image, shot, endless=False)
        for warning in request.warnings:
            log.warning("%s", warning)
        out.parent.mkdir(parents=True, exist_ok=True)
        if as_video:
            from worldreel.server.video.mp4 import Mp4Writer

        with Mp4Writer(out, *request.size, fps or DEFAULT_FPS) if as_video else NpyWriter(out, request) as writer:
            engine.start()
            session = Session(request)
            for chunk in track(engine.stream(session), "Generating", session.chunks, console=Console(stderr=True)):
                started = session.clock()
                writer.write(chunk.frames)
                chunk.row.encode_ms = 1000 * (session.clock() - started)
    print(f"{out}: {request.frames} frames of {request.size}, seed {request.seed}")
