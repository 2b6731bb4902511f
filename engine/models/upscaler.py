"""Real-ESRGAN's compact network (SRVGGNetCompact): a plain stack of convolutions that enlarges one frame at a time."""

from torch import Tensor, nn


class Upscaler(nn.Module):
    """The parameters have the published names."""

    def __init__(self, width: int, depth: int, scale: int) -> None:
        super().__init__()
        self.scale = scale
        layers: list[nn.Module] = []
        for inputs in [3] + [width] * depth:
            layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.PReLU(width)]
        self.body = nn.Sequential(*layers, nn.Conv2d(width, 3 * scale**2, 3, padding=1))

    def forward(self, pictures: Tensor) -> Tensor:
        """From [N, 3, H, W] in [0, 1] to the square that each pixel becomes, unclamped: [N, H, W, 3, scale, scale]."""
        detail = self.body(pictures.to(self.get_parameter("body.0.weight").dtype))
        squares = detail.movedim(1, -1).unflatten(-1, (3, self.scale, self.scale))
        return squares + pictures.movedim(1, -1)[..., None, None]  # in the pictures' type: BF16 would round some levels
