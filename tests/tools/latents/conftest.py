from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from worldreel.tools.latents import store
from worldreel.tools.latents.options import Options

WAN = Path(__file__).parents[2] / "golden" / "checkpoint" / "vae"


@pytest.fixture(scope="session")
def vaes(tmp_path_factory):
    """Folders of tiny autoencoders, by name."""
    from diffusers import AutoencoderKL, AutoencoderKLFlux2

    folder = tmp_path_factory.mktemp("vaes")
    tiny = dict(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(8, 8),
        layers_per_block=1,
        latent_channels=4,
        norm_num_groups=4,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        flux2 = AutoencoderKLFlux2(**tiny)
        flux2.bn.running_mean.normal_()
        flux2.bn.running_var.uniform_(0.5, 2)
        flux2.save_pretrained(folder / "flux2")
        AutoencoderKLFlux2(**tiny).save_pretrained(folder / "other")
        AutoencoderKL(**tiny, scaling_factor=0.4, shift_factor=0.1).save_pretrained(folder / "kl")
    return {"wan": str(WAN)} | {name: str(folder / name) for name in ("flux2", "other", "kl")}


@pytest.fixture
def pictures(tmp_path):
    """Ten 32x16 pictures in tmp_path/in, under two labels; the value is their pixels, in order."""
    pixels = np.random.default_rng(0).integers(0, 256, (10, 16, 32, 3), dtype=np.uint8)
    for index, picture in enumerate(pixels):
        path = tmp_path / "in" / ("cat" if index < 6 else "dog") / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)
    return pixels


@pytest.fixture
def options(tmp_path, vaes):
    def make(**changes):
        usual = dict(source=tmp_path / "in", out=tmp_path / "out", vae=vaes["flux2"], width=32, height=16)
        return Options(**usual | {"shard_size": 4, "device": "cpu"} | changes)

    return make


@pytest.fixture
def tensors(tmp_path):
    """Read a whole output as one tensor for each key."""

    def read(out=tmp_path / "out"):
        shards = [load_file(out / entry.file) for entry in store.read_entries(out).values()]
        return {key: torch.cat([shard[key] for shard in shards]) for key in shards[0]}

    return read


@pytest.fixture
def write_video():
    """Write (T, H, W, 3) losslessly."""

    def write(path, clip, rotation=0):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, av.open(file, "w", format="mov") as container:
            stream = container.add_stream("png", rate=16, width=clip.shape[2], height=clip.shape[1], pix_fmt="rgb24")
            if rotation:
                stream.set_display_rotation(rotation)
            for frame in clip:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
            container.mux(stream.encode())

    return write
