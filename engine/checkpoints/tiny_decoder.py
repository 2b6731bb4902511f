"""From `--decoder` to a checked TAEHV file. No torch here."""

from dataclasses import dataclass
from pathlib import Path

from worldreel.engine.checkpoints.files.checkpoint import open_checkpoint
from worldreel.engine.checkpoints.locate import locate
from worldreel.engine.checkpoints.names import Tensors
from worldreel.engine.errors import InputError
from worldreel.engine.shapes import LATENT_CHANNELS, WAN_MEAN, WAN_STD, VaeShape

# A stage is three memory blocks at a width, a growth in time by a factor, and a doubling convolution to a new width.
STAGES = ((256, 1, 128), (128, 2, 64), (64, 2, 64))
# The published files have the same tensors, so only a name tells which latents one takes.
PUBLISHED_LATENTS = {"taew2_1": "normalised", "lighttaew2_1": "raw"}


@dataclass(frozen=True)
class TinyFile:
    path: Path
    latents: str  # "normalised", as the DiT makes them, or "raw", as the full decoder takes them


def find_tiny_decoder(name: str | None, latents: str, vae: VaeShape, weights: bool = True) -> TinyFile | None:
    """`name` is a file, or OWNER/REPOSITORY/FILE on the hub. Without `weights`, it is not opened."""
    if name is None:
        if latents != "auto":
            raise InputError("has no use without --decoder", "decoder_latents")
        return None
    if max(abs(ours - wan) for ours, wan in zip(vae.mean + vae.std, WAN_MEAN + WAN_STD, strict=True)) > 0.01:
        raise InputError("a tiny decoder reads Wan 2.1's latents, and this model's VAE has latents of its own")
    path = Path(name).expanduser().absolute()
    if weights:
        path = path if path.exists() else download(name)
        tiny_tensors(path)
    if latents == "auto" and not (latents := PUBLISHED_LATENTS.get(Path(name).stem.lower(), "")):
        raise InputError(
            f"the name {path.name} does not say how its latents are scaled. Choose normalised if it comes from "
            "taew2_1, or raw if it comes from lighttaew2_1",
            "decoder_latents",
        )
    return TinyFile(path, latents)


def download(name: str) -> Path:
    parts = name.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or name.startswith((".", "/", "~")) or Path(parts[0]).exists():
        raise InputError(f"{name!r} is neither a file nor OWNER/REPOSITORY/FILE on the hub")
    file = parts[2]
    repository = locate("hf://" + "/".join(parts[:2]), lambda place: place.repository.has(file)).repository
    if not repository.has(file):
        raise InputError(f"{repository.name} has no file {file}")
    repository.fetch([file])
    repository.keep()
    return repository.path(file)


def tiny_shapes() -> dict[str, tuple[int, ...]]:
    """A layer's name is its place in the published list, which has layers without weights too."""
    biased = {"1": (STAGES[0][0], LATENT_CHANNELS), "22": (3, STAGES[-1][2])}
    shapes: dict[str, tuple[int, ...]] = {}
    for start, (width, growth, outputs) in zip((3, 9, 15), STAGES, strict=True):
        for block in range(start, start + 3):
            biased |= {f"{block}.conv.{index}": (width, width if index else 2 * width) for index in (0, 2, 4)}
        shapes[f"{start + 4}.conv.weight"] = growth * width, width, 1, 1
        shapes[f"{start + 5}.weight"] = outputs, width, 3, 3
    for layer, channels in biased.items():
        shapes |= {f"{layer}.weight": (*channels, 3, 3), f"{layer}.bias": channels[:1]}
    return shapes


def tiny_tensors(path: Path) -> Tensors:
    """The decoder's tensors, checked. A growth layer may have extra rows, of which the last count."""
    stored, shapes = open_checkpoint(path).tensors, tiny_shapes()
    tensors = {name.removeprefix("decoder."): tensor for name, tensor in stored.items() if name.startswith("decoder.")}
    refusal = f"{path.name} is not a TAEHV decoder for Wan 2.1, such as taew2_1 or lighttaew2_1: tensor decoder."
    for name, shape in shapes.items():
        if (tensor := tensors.get(name)) is None:
            raise InputError(f"{refusal}{name} is missing")
        extra_rows = name.endswith(".conv.weight") and tensor.shape[1:] == shape[1:] and tensor.shape[0] > shape[0]
        if tensor.shape != shape and not extra_rows:
            raise InputError(f"{refusal}{name} has shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.dtype not in ("float16", "bfloat16", "float32", "float64"):
            raise InputError(f"{refusal}{name} is {tensor.dtype}")
    if extra := sorted(tensors.keys() - shapes.keys()):
        raise InputError(f"{refusal}{extra[0]} is extra")
    return tensors
