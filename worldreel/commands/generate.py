"""`worldreel generate`: one clip to a file, or a batch of them to a folder."""

from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from worldreel.commands.help import VIDEO_SECTION
from worldreel.commands.options import SERVING_ONLY, refuse, typed_flags, with_options, with_request_flags
from worldreel.engine.config import EngineConfig, PresetOptions
from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.inputs.options import RequestOptions

BATCH_FLAGS = {"batch", "out", "url", "api_key", "parallel"}
MAY_COUNT_SECONDS = {"seconds", "prompts", "actions", "trajectory"}


def flag(text: str, section: str = "Batches and servers", **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=section, show_default=False, **options)


@with_options(EngineConfig, without=SERVING_ONLY)
@with_request_flags
def generate(
    config: EngineConfig,
    context: typer.Context,
    out: Annotated[Path | None, flag("out.mp4, or a .webm, .gif, .webp, .png or lossless .npy.", VIDEO_SECTION)] = None,
    save_walk: Annotated[Path | None, flag("Save the clip's walk here, to go on from later.", VIDEO_SECTION)] = None,
    batch: Annotated[Path | None, flag("A .jsonl file with a line for each clip. --out is then a folder.")] = None,
    url: Annotated[str | None, flag("Have this server make the clips.")] = None,
    api_key: Annotated[str | None, flag("For --url.", envvar="WORLDREEL_API_KEY")] = None,
    parallel: Annotated[int, flag("Clips that a batch keeps on the server (16).", min=1, max=512)] = 16,
    **request: Any,
) -> None:
    """Make one clip or a batch, with no server unless --url names one."""
    given = typed_flags(context)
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

    from worldreel.tools.shoot import ClipToSave  # FFmpeg is slow to load, and most commands need none

    refuse(given & {"parallel"}, "goes with --batch")
    fps = RequestOptions.checked(fps=request["fps"]).fps
    out = (out or Path("out.mp4")).expanduser()
    if "fps" in given and out.suffix.lower() == ".npy" and not given & MAY_COUNT_SECONDS:
        raise InputError("a .npy file has no frame rate", "fps")
    preset = config.model_dump(include=set(PresetOptions.model_fields))
    clip = ClipToSave(request | preset, fps, out, save_walk and save_walk.expanduser())
    if url is None:
        clip.make_here(config)
    else:
        clip.make_there(url, api_key)


def make_batch(config: EngineConfig, file: Path, folder: Path, url: str | None, key: str | None, parallel: int) -> None:
    from worldreel.tools.batch.makers import LocalMaker, ServerMaker
    from worldreel.tools.batch.run import MANIFEST, run_batch

    with closing(LocalMaker(config) if url is None else ServerMaker(url, key, config)) as maker:
        try:
            counts = run_batch(file, folder, maker, 1 if url is None else parallel)
        except KeyboardInterrupt:
            typer.echo(f"Interrupted. The finished clips are in {folder}; run this again for the rest.", err=True)
            raise
        except ConnectionError as error:
            raise ConnectionError(f"{error}; run the batch again to go on") from error
    print(f"{folder}: {counts['made']} clips made, {counts['kept']} kept from before, {counts['failed']} failed")
    if counts["failed"]:
        raise GenerationError(f"not every clip was made; {folder / MANIFEST} says why")
