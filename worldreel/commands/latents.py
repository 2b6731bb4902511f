"""`worldreel latents`: a dataset as shards of VAE latents."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from worldreel.engine.errors import GenerationError, InputError
from worldreel.engine.files import whole_file
from worldreel.tools.latents.options import Options

app = typer.Typer(help="Encode images or videos into shards of VAE latents.", no_args_is_help=True)

Shards = Annotated[Path, typer.Argument(metavar="DIR", help="A folder that `encode` wrote.")]
Device = Annotated[str, typer.Option(help="auto, cpu or cuda.")]


@app.command()
def encode(
    source: Annotated[Path, typer.Argument(metavar="DIR", help="Images, videos or crops. Sub-folders are labels.")],
    vae: Annotated[str, typer.Option(help="A VAE or a model with one: a folder, a hub id, Wan's own file, or demo.")],
    size: Annotated[str, typer.Option(metavar="WxH", help="Pictures are scaled to cover this, then centre-cropped.")],
    out: Annotated[Path, typer.Option(help="The folder for the shards. A rerun resumes.")],
    shard_size: Annotated[int, typer.Option(help="Samples in a shard.")] = 4096,
    flip: Annotated[bool, typer.Option("--flip", help="Also store the latents of the mirrored pixels.")] = False,
    sample: Annotated[bool, typer.Option("--sample", help="Sample the posterior instead of taking its mode.")] = False,
    seed: Annotated[int | None, typer.Option(help="The seed for --sample; 0 if not given.")] = None,
    normalize: Annotated[bool, typer.Option("--normalize", help="Apply the VAE's latent mean and deviation.")] = False,
    frames: Annotated[int | None, typer.Option(help="Frames to take from the start of each video.")] = None,
    kind: Annotated[str | None, typer.Option(help="images, videos or crops, if DIR holds several kinds.")] = None,
    precision: Annotated[str, typer.Option(help="exact (fp32) or fast (BF16 arithmetic).")] = "exact",
    device: Device = "auto",
    batch_size: Annotated[int | None, typer.Option(help="Samples in a batch; chosen from the size.")] = None,
    workers: Annotated[int | None, typer.Option(help="Loading threads for each rank; one a core, up to 8.")] = None,
) -> None:
    """Encode a folder. Under torchrun, the ranks share the work."""
    sides = re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s*", size)
    if not sides:
        raise InputError(f"must be WIDTHxHEIGHT, such as 256x256, not {size!r}", "size")
    options = Options(
        source=source,
        out=out,
        vae=vae,
        width=int(sides[1]),
        height=int(sides[2]),
        shard_size=shard_size,
        flip=flip,
        sample=sample,
        seed=seed,
        normalize=normalize,
        kind=kind,
        frames=frames,
        precision=precision,
        device=device,
        batch_size=batch_size,
        workers=workers,
    )
    from worldreel.tools.latents.encode import encode as run

    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    hidden = os.environ.get("RANK", "0") != "0"
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=hidden) as bar:
        task = bar.add_task("encoding", total=None, visible=False)
        summary = run(
            options, console.print, lambda done, total: bar.update(task, completed=done, total=total, visible=True)
        )
    if summary is not None:
        print(
            f"{summary['num_samples']} samples in {summary['num_shards']} shards ({summary['shards_found']} found, "
            f"{summary['shards_written']} written), {summary['num_skipped']} files skipped, "
            f"{summary['samples_per_second']:.1f} samples/s"
        )


@app.command()
def verify(folder: Shards) -> None:
    """Check every shard against the manifest."""
    from worldreel.tools.latents.verify import verify as run

    entries, problems = run(folder)
    for problem in problems:
        print(problem)
    if problems:
        raise GenerationError(f"{len(problems)} problem(s) in {folder}; running the same encode again repairs it")
    print(f"ok: {sum(entry.num_samples for entry in entries)} samples in {len(entries)} shards")


@app.command()
def decode(
    folder: Shards,
    out: Annotated[Path, typer.Option(help="The picture to write: .png or .jpg.")] = Path("decoded.png"),
    count: Annotated[int, typer.Option(help="Samples to show, spread over the dataset.")] = 8,
    vae: Annotated[str | None, typer.Option(help="Where the VAE is, if it has moved since the encode.")] = None,
    device: Device = "auto",
) -> None:
    """Turn a few samples back into a picture."""
    if out.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"must end in .png or .jpg, not {out.name!r}", "out")
    from worldreel.tools.latents.decode import decode as run

    picture = run(folder, count, vae, device)
    out.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(out) as partial:
        picture.save(partial, "PNG" if out.suffix.lower() == ".png" else "JPEG")
    print(f"wrote {out}")
