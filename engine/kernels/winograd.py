"""A 3x3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3) in space, as torch matmuls.

Time stays direct. A tile of four frames would carry rounding forward a whole latent frame in each layer, which is
further than a restore decodes.
"""

import torch
from torch import Tensor

from worldreel.engine.ledger.vae_layout import TILE

SPAN = TILE + 2  # a tile's inputs, along each side
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. These round less than the usual 0, 1, -1, 2 and -2.
STRIP_ROWS = 384  # of each matmul: enough to pay for reading the weights, and few enough to stay in the cache


def _powers(count: int) -> Tensor:
    """Evaluates a polynomial with `count` coefficients at each point."""
    rows = [[point**power for power in range(count)] for point in POINTS] + [[0] * (count - 1) + [1]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def _both_sides(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


WEIGHTS_IN = _both_sides(_powers(3))
TILES_IN = _both_sides(_powers(SPAN).inverse().T.round(decimals=12))
TILES_OUT = _both_sides(_powers(TILE).T)


def transform_weight(weight: Tensor) -> Tensor:
    """[outputs, inputs, 3, 3, 3] to [3, 36, inputs, outputs]."""
    outputs, inputs = weight.shape[:2]
    return (WEIGHTS_IN @ weight.permute(2, 3, 4, 1, 0).reshape(3, 9, -1)).view(3, -1, inputs, outputs)


def convolve(window: Tensor, weight: Tensor, bias: Tensor, halo: int) -> Tensor:
    """[2 + frames, height, halo + width + halo, inputs] to [frames, height, width, outputs], with zeros all round."""
    frames, height, width = len(window) - 2, window.shape[1], window.shape[2] - 2 * halo
    inputs, outputs = weight.shape[2:]
    down, across = -(-height // TILE), -(-width // TILE)
    step = min(down, -(-STRIP_ROWS // (frames * across)))
    out = window.new_empty(frames, down * TILE, across * TILE, outputs)
    padded = window.new_zeros(frames + 2, step * TILE + 2, across * TILE + 2, inputs)
    scratch = [window.new_empty(SPAN**2 * (frames + 2) * step * across * max(inputs, outputs)) for _ in range(2)]

    def spare(index: int, *shape: int) -> Tensor:
        return scratch[index][: torch.Size(shape).numel()].view(shape)

    for row in range(0, down, step):
        rows = min(step, down - row)
        top, count = row * TILE - 1, rows * across
        source = window[:, max(top, 0) : top + rows * TILE + 2]
        start, stop = int(top < 0), int(top < 0) + source.shape[1]
        padded[:, start:stop, 1 - halo : 1 + width + halo] = source
        padded[:, stop:] = 0
        tiles = padded[:, : rows * TILE + 2].unfold(1, SPAN, TILE).unfold(2, SPAN, TILE).permute(4, 5, 0, 1, 2, 3)
        gathered = spare(0, *tiles.shape).copy_(tiles).view(SPAN**2, -1)
        spectra = torch.mm(TILES_IN, gathered, out=spare(1, *gathered.shape)).view(SPAN**2, -1, inputs)
        products = spare(0, SPAN**2, frames * count, outputs)
        for tap in range(3):
            taken = spectra[:, tap * count : (tap + frames) * count]
            torch.baddbmm(products, taken, weight[tap], beta=min(tap, 1), out=products)
        pixels = torch.mm(TILES_OUT, products.flatten(1), out=spare(1, TILE**2, frames * count * outputs))
        target = out.view(frames, down, TILE, across, TILE, outputs)[:, row : row + rows]
        torch.add(pixels.view(TILE, TILE, frames, rows, across, -1).permute(2, 3, 0, 4, 1, 5), bias, out=target)
    return out[:, :height, :width].contiguous()
