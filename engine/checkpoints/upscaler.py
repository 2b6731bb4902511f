"""From `--upscaler` to a checked file of Real-ESRGAN's compact architecture. No torch here."""

from dataclasses import dataclass
from pathlib import Path

from worldreel.engine.checkpoints.files.checkpoint import open_checkpoint
from worldreel.engine.checkpoints.fingerprint import file_hash
from worldreel.engine.checkpoints.names import Tensors
from worldreel.engine.errors import InputError

OWN_UPSCALER = "upscaler/model.safetensors"  # in a model's folder
FACTORS = (1, 2, 4)  # what a request may ask for
BRANCHES = ("params_ema.", "params.", "")  # where its trainer keeps the weights, the best first


@dataclass(frozen=True)
class UpscalerFile:
    path: Path | None  # None: random weights
    fingerprint: str  # a hash of the file
    width: int
    depth: int  # convolutions between the first and the last
    scale: int

    @property
    def factors(self) -> tuple[int, ...]:
        """Those above 1 that it serves. A smaller factor than its own is made by averaging its pixels."""
        return tuple(factor for factor in FACTORS[1:] if factor <= self.scale)

    @property
    def convs(self) -> list[tuple[int, int]]:
        """The input and output channels of each 3x3 convolution. All run at the small frame's size."""
        return [(3, self.width), *[(self.width, self.width)] * self.depth, (self.width, 3 * self.scale**2)]

    @property
    def weights(self) -> int:
        """In the convolutions. Each is one multiply-add for each pixel of the small frame."""
        return sum(9 * inputs * outputs for inputs, outputs in self.convs)


def frames_for_rank(count: int, ranks: int, rank: int = 0) -> range:
    """Which of a latent frame's `count` frames a rank enlarges. Rank 0 has the most, and the last may have none."""
    share = -(-count // ranks)
    return range(count)[rank * share : (rank + 1) * share]


def upscaler_tensors(path: Path) -> Tensors:
    stored = open_checkpoint(path).tensors
    branch = next((branch for branch in BRANCHES if f"{branch}body.0.weight" in stored), "")
    return {name.removeprefix(branch): tensor for name, tensor in stored.items() if name.startswith(branch)}


def read_upscaler_file(path: Path) -> UpscalerFile:
    """Its sizes are measured from its first and last tensors, and then every tensor is checked against them."""
    tensors = upscaler_tensors(path)
    refusal = f"{path.name} is not of Real-ESRGAN's compact architecture (SRVGGNetCompact), as realesr-animevideov3 is"
    depth = sum(name.endswith(".bias") for name in tensors) - 2  # only the convolutions have one
    first, last = tensors.get("body.0.bias"), tensors.get(f"body.{2 * depth + 2}.bias")
    if first is None or last is None or depth < 0:
        raise InputError(refusal)
    scales = {3 * scale**2: scale for scale in FACTORS[1:]}
    if last.numel not in scales:
        raise InputError(f"{path.name} does not enlarge RGB pictures by 2 or by 4")
    upscaler = UpscalerFile(path, file_hash(path), first.numel, depth, scales[last.numel])

    shapes: dict[str, tuple[int, ...]] = {f"body.{2 * index + 1}.weight": (first.numel,) for index in range(depth + 1)}
    for index, (inputs, outputs) in enumerate(upscaler.convs):
        shapes |= {f"body.{2 * index}.weight": (outputs, inputs, 3, 3), f"body.{2 * index}.bias": (outputs,)}
    for name in sorted(shapes.keys() | tensors.keys()):
        if name not in tensors or name not in shapes:
            raise InputError(f"{refusal}: tensor {name} is {'extra' if name in tensors else 'missing'}")
        if tensors[name].shape != shapes[name] or "float" not in tensors[name].dtype:
            found = f"{tensors[name].dtype} {list(tensors[name].shape)}"
            raise InputError(f"{refusal}: tensor {name} is {found}, not floating point {list(shapes[name])}")
    return upscaler
