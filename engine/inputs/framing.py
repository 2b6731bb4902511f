"""How a picture of one shape fills a video of another, and the lens that the video is made with."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.inputs.camera import Intrinsics, default_intrinsics, scaled_intrinsics
from worldreel.engine.inputs.image import fit_image
from worldreel.engine.inputs.trajectory import Trajectory
from worldreel.engine.inputs.trajectory.checks import check_fov
from worldreel.engine.inputs.trajectory.documents import focal_length
from worldreel.engine.shapes import Size

Fit = Literal["stretch", "crop", "pad"]


@dataclass(frozen=True)
class Framing:
    fit: Fit
    fov: float | None  # horizontal, in degrees
    path: Trajectory | None
    lanczos: bool = False  # resample as Pillow does, in 8 bits, and not as PyTorch's bicubic does

    def __post_init__(self) -> None:
        if self.fov is not None:
            check_fov(self.fov)

    def picture(self, image: np.ndarray, size: Size) -> np.ndarray:
        """uint8 (H, W, 3) as the model's float32 (3, height, width), centred. Padding is black."""
        whole = image.shape[1], image.shape[0]
        spans = self._spans(whole, size)
        framed = np.full((3, size.height, size.width), -1, np.float32)
        filled = framed[:, *_middle(size, np.minimum(spans, 1))]
        _, height, width = filled.shape
        if self.lanczos:
            resize = ImageOps.fit if self.fit == "crop" else Image.Image.resize
            resized = resize(Image.fromarray(image), (width, height), Image.Resampling.LANCZOS)
            filled[:] = np.asarray(resized, np.float32).transpose(2, 0, 1) / 127.5 - 1
        else:
            filled[:] = fit_image(image[_middle(whole, 1 / np.maximum(spans, 1))], width, height)
        return framed

    def lens(self, spec: ModelSpec, size: Size, image: np.ndarray | None) -> Intrinsics:
        """`fov` comes first, then the model's own lens, then the path's, then the keys'."""
        if self.fov is not None:
            focal = focal_length(size.width, self.fov)
            return Intrinsics(focal, focal, size.width / 2, size.height / 2)
        return _own_lens(spec, size) or self._recorded_lens(size, image) or default_intrinsics(size)

    def warnings(self, spec: ModelSpec, size: Size) -> list[str]:
        if (own := _own_lens(spec, size)) is None:
            return []
        if self.fov is not None:
            return [f"{spec.name} was trained with one lens, and its picture may fall apart with this fov"]
        recorded = self._recorded_lens(size, None)
        if recorded and not np.allclose(recorded, own, rtol=0.01):
            return [f"{spec.name} was trained with one lens, which is used in place of the path's"]
        return []

    def _recorded_lens(self, size: Size, image: np.ndarray | None) -> Intrinsics | None:
        """The camera's pictures would be fitted as the start image is, and its lens goes with them."""
        path = self.path
        if path and path.intrinsics is not None:
            lens, picture = scaled_intrinsics(path.intrinsics, size), path.size
        elif path and path.fov is not None:  # the start image is the only picture of this camera that there is
            picture = size if image is None else (image.shape[1], image.shape[0])
            fx, fy = (focal_length(picture[0], path.fov) * np.divide(size, picture)).tolist()
            lens = Intrinsics(fx, fy, size.width / 2, size.height / 2)
        else:
            return None
        if picture is None or self.fit == "stretch":
            return lens
        spans, centre = self._spans(picture, size), np.divide(size, 2)
        return Intrinsics(*(spans * lens[:2]).tolist(), *(centre + spans * (lens[2:] - centre)).tolist())

    def _spans(self, picture: tuple[float, float], size: Size) -> np.ndarray:
        """How many times the video's width and height a picture covers, once it is fitted."""
        zoom = np.divide(size, picture)
        return np.ones(2) if self.fit == "stretch" else (zoom.max() if self.fit == "crop" else zoom.min()) / zoom


def reference_pictures(spec: ModelSpec, images: list[np.ndarray]) -> np.ndarray:
    """Each image stretched to the model's square, as uint8 [slots, side, side, 3]."""
    square = spec.reference_grid.size
    stretched = (Image.fromarray(image).resize(square, Image.Resampling.BICUBIC) for image in images)
    return np.stack([np.asarray(picture) for picture in stretched])


def _middle(size: tuple[int, int], shares: np.ndarray) -> tuple[slice, slice]:
    """The rows and columns of a centred part, which has these shares of the width and height."""
    lengths = np.rint(size * shares).clip(1).astype(int)
    columns, rows = (slice((side - part) // 2, (side + part) // 2) for side, part in zip(size, lengths, strict=True))
    return rows, columns


def _own_lens(spec: ModelSpec, size: Size) -> Intrinsics | None:
    """At another size its focal length stays, as the keys' does."""
    if spec.lens is None or spec.native_size is None:
        return None
    fx, fy, cx, cy = spec.lens
    return Intrinsics(fx, fy, cx * size.width / spec.native_size.width, cy * size.height / spec.native_size.height)
