"""From `--decoder` to a checked TAEHV file. No torch here."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from worldreel.engine.checkpoints.files.checkpoint import open_checkpoint
from worldreel.engine.checkpoints.fingerprint import file_hash
from worldreel.engine.checkpoints.locate import locate
from worldreel.engine.checkpoints.names import Tensors
from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.errors import InputError
from worldreel.engine.shapes import WAN22_VAE, VaeShape

OWN = "tiny"  # the model's own
# The published files have the same tensors, so only a name tells which latents one takes.
PUBLISHED_LATENTS = {"taew2_1": "normalised", "lighttaew2_1": "raw", "taew2_2": "normalised"}
PUBLISHED_STEMS = {"2.1": "taew2_1", "2.2": "taew2_2"}  # by the VAE's version
PUBLISHED_IN = "lightx2v/Autoencoders"
PUBLISHED_WIDTHS = (256, 128, 64, 64)
GROWTHS = (1, 2, 2)  # of each stage, in time


@dataclass(frozen=True)
class TinyFile:
    path: Path | None  # None: seeded random weights
    latents: str  # "normalised", as the DiT makes them, or "raw", as the full decoder takes them
    fingerprint: str = ""  # a hash of the file; empty if it was not read
    widths: tuple[int, ...] = PUBLISHED_WIDTHS

    @property
    def stages(self) -> list[tuple[int, int, int]]:
        """Each is three memory blocks at a width, a growth in time, and a doubling convolution to a new width."""
        return list(zip(self.widths[:-1], GROWTHS, self.widths[1:], strict=True))


def own_tiny_decoder(repositories: Iterable[Folder], vae: VaeShape) -> str:
    """The published tiny decoder for this VAE: beside the model if it is there, and otherwise on the hub."""
    stem = PUBLISHED_STEMS[vae.version]
    for repository in repositories:
        for file in filter(repository.has, (f"{stem}.pth", f"{stem}.safetensors")):
            return repository.address(file)
    return f"{PUBLISHED_IN}/{stem}.safetensors"


def find_tiny_decoder(
    name: str | None, latents: str, vae: VaeShape, own: str | None, weights: bool = True
) -> TinyFile | None:
    """`name` is a file, OWNER/REPOSITORY/FILE on the hub, or `tiny` for `own`. Without `weights`, it is not opened."""
    if name is None:
        if latents != "auto":
            raise InputError("has no use without --decoder", "decoder_latents")
        return None
    if not has_wan_latents(vae):
        raise InputError(
            f"a tiny decoder reads Wan {vae.version}'s latents, and this model's VAE has latents of its own"
        )
    if (name := own if name == OWN else name) is None:
        return TinyFile(None, "normalised" if latents == "auto" else latents)
    path = Path(name).expanduser().absolute()
    tiny = TinyFile(path, PUBLISHED_LATENTS.get(path.stem.lower(), "") if latents == "auto" else latents)
    if weights:
        tiny = read_tiny_file(path if path.exists() else download(name), tiny.latents, vae)
    if not tiny.latents:
        raise InputError(
            f"the name {path.name} does not say how its latents are scaled. Choose normalised if it comes from "
            "taew2_1 or taew2_2, or raw if it comes from lighttaew2_1",
            "decoder_latents",
        )
    return tiny


def has_wan_latents(vae: VaeShape) -> bool:
    wan = WAN22_VAE if vae.version == "2.2" else VaeShape()
    return max(abs(ours - its) for ours, its in zip(vae.mean + vae.std, wan.mean + wan.std, strict=True)) <= 0.01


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


def tiny_shapes(tiny: TinyFile, vae: VaeShape) -> dict[str, tuple[int, ...]]:
    """A layer's name is its place in the published list, which has layers without weights too."""
    biased = {"1": (tiny.widths[0], vae.latents.channels), "22": (vae.pixel_channels, tiny.widths[-1])}
    shapes: dict[str, tuple[int, ...]] = {}
    for start, (width, growth, outputs) in zip((3, 9, 15), tiny.stages, strict=True):
        for block in range(start, start + 3):
            biased |= {f"{block}.conv.{index}": (width, width if index else 2 * width) for index in (0, 2, 4)}
        shapes[f"{start + 4}.conv.weight"] = growth * width, width, 1, 1
        shapes[f"{start + 5}.weight"] = outputs, width, 3, 3
    for layer, channels in biased.items():
        shapes |= {f"{layer}.weight": (*channels, 3, 3), f"{layer}.bias": channels[:1]}
    return shapes


def tiny_tensors(path: Path) -> Tensors:
    stored = open_checkpoint(path).tensors
    return {name.removeprefix("decoder."): tensor for name, tensor in stored.items() if name.startswith("decoder.")}


def read_tiny_file(path: Path, latents: str, vae: VaeShape) -> TinyFile:
    """With the file's own widths, once every tensor is checked. A growth layer may have extra rows, of which the last
    count."""
    tensors = tiny_tensors(path)
    layers = [tensors.get(f"{index}.weight") for index in (1, 8, 14, 20)]  # those that change the width
    widths = tuple(layer.shape[0] for layer in layers if layer and layer.numel > 1)
    tiny = TinyFile(path, latents, file_hash(path), widths if len(widths) == len(layers) else PUBLISHED_WIDTHS)
    shapes, example = tiny_shapes(tiny, vae), PUBLISHED_STEMS[vae.version]
    refusal = f"{path.name} is not a TAEHV decoder for Wan {vae.version}, such as {example}: tensor decoder."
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
    return tiny
