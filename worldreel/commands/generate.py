"""`worldreel generate`: one clip to a file, or a batch of them to a folder."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from worldreel.arguments import Shot
from worldreel.commands.bench import refuse
from worldreel.commands.options import SERVING_ONLY, with_options
from worldreel.engine.config import EngineConfig, PresetOptions
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.timing import DEFAULT_FPS, MAX_FPS

BATCH_FLAGS = {"batch", "out", "url", "api_key", "parallel"}
MAY_COUNT_SECONDS = {"seconds", "prompt_at", "actions", "trajectory"}


def flag(text: str, **options: Any) -> Any:
    return typer.Option(help=text, show_default=False, **options)


@with_options(EngineConfig, without=SERVING_ONLY)
def generate(
    config: EngineConfig,
    context: typer.Context,
    out: Annotated[Path | None, flag("out.mp4, or a .webm, .gif, .webp, numbered .png or lossless .npy.")] = None,
    prompt: Annotated[str | None, flag("What the video shows.")] = None,
    prompt_at: Annotated[list[str] | None, flag('A later prompt, such as "5s:night". May be repeated.')] = None,
    image: Annotated[Path | None, flag("The picture it starts from.")] = None,
    fit: Annotated[str | None, flag("How that fills the video (stretch).", metavar="stretch|crop|pad")] = None,
    size: Annotated[str | None, flag("WIDTHxHEIGHT, in multiples of 16.")] = None,
    frames: Annotated[int | None, flag("Video frames: as many as the camera input has, or 81.")] = None,
    seconds: Annotated[float | None, flag("The length in seconds, instead of --frames.")] = None,
    fps: Annotated[int | None, flag("The playback rate, by which seconds count (16).", min=1, max=MAX_FPS)] = None,
    seed: Annotated[int | None, flag("Random unless given.")] = None,
    actions: Annotated[str | None, flag('Camera keys, such as "w*6,l:0.5*2s,-*3".')] = None,
    trajectory: Annotated[Path | None, flag("A camera file, or its folder: .npy, COLMAP, nerfstudio, TUM...")] = None,
    speed: Annotated[float | None, flag("Multiplies how far the camera travels (1).")] = None,
    scale: Annotated[float | None, flag("Key steps for each unit of the path. Else its largest step is 1.")] = None,
    fov: Annotated[float | None, flag("The horizontal field of view, in degrees.")] = None,
    walk: Annotated[Path | None, flag("Replay this walk, and add any length or camera input to it.")] = None,
    at: Annotated[int | None, flag("Keep only this many of the walk's chunks.")] = None,
    save_walk: Annotated[Path | None, flag("Save the clip's walk here, to go on from later.")] = None,
    batch: Annotated[Path | None, flag("A .jsonl file with a line for each clip. --out is then a folder.")] = None,
    url: Annotated[str | None, flag("Have this server make the clips.")] = None,
    api_key: Annotated[str | None, flag("For --url.", envvar="WORLDREEL_API_KEY")] = None,
    parallel: Annotated[int, flag("Clips that a batch keeps on the server (16).", min=1, max=512)] = 16,
) -> None:
    """Make one clip or a batch, with no server unless --url names one."""
    given = {name for name in context.params if getattr(context.get_parameter_source(name), "name", 0) == "COMMANDLINE"}
    engine_flags = given & EngineConfig.model_fields.keys()
    if url is None:
        refuse(given & {"api_key", "parallel"}, "goes with --url")
    else:
        refuse(engine_flags - PresetOptions.model_fields.keys(), "does not go with --url: the server has its own")
    if batch is not None:
        refuse(given - BATCH_FLAGS - engine_flags, "does not go with --batch: put it in the lines")
        if out is None:
            raise InputError("is required with --batch: the folder for its clips", "out")
        make_batch(config, batch.expanduser(), out.expanduser(), url, api_key, parallel)
        return

    from worldreel.tools.shoot import Take  # FFmpeg is slow to load, and most commands need none

    refuse(given & {"parallel"}, "goes with --batch")
    shot: Any = {name: context.params[name] for name in Shot.__annotations__ if name in context.params}
    shot["prompts"] = prompt_at or None
    out = (out or Path("out.mp4")).expanduser()
    if fps is not None and out.suffix.lower() == ".npy" and not given & MAY_COUNT_SECONDS:
        raise InputError("a .npy file has no frame rate", "fps")
    take = Take(prompt, image, shot, fps or DEFAULT_FPS, out, save_walk and save_walk.expanduser())
    if url is None:
        take.make_here(config)
    else:
        take.make_there(url, api_key)


def make_batch(config: EngineConfig, file: Path, folder: Path, url: str | None, key: str | None, parallel: int) -> None:
    from worldreel.tools.batch.makers import LocalMaker, ServerMaker
    from worldreel.tools.batch.run import MANIFEST, run_batch

    with closing(LocalMaker(config) if url is None else ServerMaker(url, key, config)) as maker:
        try:
            counts = run_batch(file, folder, maker, 1 if url is None else parallel)
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. The finished clips are in {folder}; run this again for the rest.", err=True)
            raise
    print(f"{folder}: {counts['made']} clips made, {counts['kept']} kept from before, {counts['failed']} failed")
    if counts["failed"]:
        raise GenerationError(f"not every clip was made; {folder / MANIFEST} says why")
