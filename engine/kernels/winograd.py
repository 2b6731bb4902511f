"""A 3x3x3 convolution with a sixth of the multiplications: Winograd's F(4x4, 3x3) in space and F(2, 3) in time.

In F(2, 3), each output frame reads the same three input frames as in the direct form. A longer tile would carry
rounding forward in time, and further than a restore decodes.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from worldreel.engine.kernels.packed import onednn_linear
from worldreel.engine.ledger.vae_layout import TILE

SPAN = TILE + 2  # a tile's inputs, along each side
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity. These round less than the usual 0, 1, -1, 2 and -2.
BLOCK_TILES = 96  # about this many go through at once, so that they stay in the cache

# Convolves the tiles x + sign * y in space: [pairs, rows, columns, 6, 6, inputs] to [..., 4, 4, outputs].
InSpace = Callable[[Tensor, Tensor, int], Tensor]
Library = Callable[[Tensor, int], InSpace]  # from a matrix for each point, [36, inputs, outputs], and a block's tiles
Fill = Callable[[slice, Tensor], None]  # writes those rows of the input, [2 + frames, rows, 1 + width + 1, inputs]


def _powers(count: int) -> Tensor:
    """Evaluates a polynomial with `count` coefficients at each point."""
    rows = [[point**power for power in range(count)] for point in POINTS] + [[0] * (count - 1) + [1]]
    return torch.tensor(rows, dtype=torch.float64, device="cpu")


def _both_sides(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous())


TAPS_IN = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], dtype=torch.float64, device="cpu")
WEIGHTS_IN = torch.kron(TAPS_IN, _both_sides(_powers(3))).float()
TILES_IN = _both_sides(_powers(SPAN).inverse().T.round(decimals=12)).float()
TILES_OUT = _both_sides(_powers(TILE).T).float()


def through_blas(weight: Tensor, tiles: int) -> InSpace:
    """Three batched matmuls: into the 36 points, the product at each point, and out to the pixels."""

    def in_space(x: Tensor, y: Tensor, sign: int) -> Tensor:
        mixed = torch.add(x, y, alpha=sign, out=x.new_empty(x.shape)).view(-1, SPAN**2, x.shape[-1])
        spectra = torch.bmm(TILES_IN.expand(len(mixed), -1, -1), mixed)
        products = torch.bmm(spectra.transpose(0, 1), weight).transpose(0, 1)
        return torch.bmm(TILES_OUT.expand(len(mixed), -1, -1), products).view(*x.shape[:3], TILE, TILE, -1)

    return in_space


def through_onednn(weight: Tensor, tiles: int) -> InSpace:
    """The same steps, though torch gives oneDNN no batched matmul in fp32. With the points first, each transform is one
    plain matmul. With the tiles first, the products are a 1x1 convolution that has a group for each point.

    oneDNN's layout for the weights depends on the number of tiles, and any other number can be 100 times slower.
    """
    points, inputs, outputs = weight.shape
    filters = weight.transpose(1, 2).reshape(-1, inputs, 1, 1)
    pointwise = [0, 0], [1, 1], [1, 1], points  # padding, stride, dilation and groups
    packed = torch.ops.mkldnn._reorder_convolution_weight(filters, *pointwise, [1, points * inputs, 1, tiles])

    def in_space(x: Tensor, y: Tensor, sign: int) -> Tensor:
        mixed = x.new_empty(SPAN, SPAN, *x.shape[:3], inputs)
        torch.add(x, y, alpha=sign, out=mixed.movedim((0, 1), (3, 4)))
        spectra = onednn_linear(TILES_IN, mixed.view(points, -1).T).view(points, tiles, inputs)
        picture = spectra.transpose(0, 1).reshape(1, 1, tiles, -1).permute(0, 3, 1, 2)
        products = torch.ops.mkldnn._convolution_pointwise.default(picture, packed, None, *pointwise, "none", [], "")
        by_point = products.view(points, outputs, tiles).transpose(1, 2).reshape(points, -1)
        return onednn_linear(TILES_OUT, by_point.T).view(TILE, TILE, *x.shape[:3], -1).movedim((0, 1), (3, 4))

    return in_space


def block_of(frames: int, height: int, width: int) -> tuple[int, int, int]:
    """A block's pairs of frames, and its rows and columns of tiles. A picture's blocks are all alike."""
    pairs, down, across = frames // 2, -(-height // TILE), -(-width // TILE)
    whole_rows = [(pairs, rows, across) for rows in range(1, down + 1) if down % rows == 0]
    parts_of_a_row = [(pairs, 1, columns) for columns in range(1, across) if across % columns == 0]
    return min(whole_rows + parts_of_a_row, key=lambda block: abs(math.log(math.prod(block) / BLOCK_TILES)))


def prepare(weight: Tensor, library: Library, tiles: int) -> list[InSpace]:
    """From [outputs, inputs, 3, 3, 3], the convolution for each of the four points in time, for blocks of `tiles`."""
    outputs, inputs = weight.shape[:2]
    taps = weight.permute(2, 3, 4, 1, 0).reshape(27, -1)
    return [library((transform @ taps).view(-1, inputs, outputs), tiles) for transform in WEIGHTS_IN.split(SPAN**2)]


def convolve(fill: Fill, inputs: int, in_space: list[InSpace], bias: Tensor, out: Tensor) -> None:
    """Into `out`, [frames, height, width, outputs], whose number of frames is even.

    The input is never whole. `fill` is asked for each row once, from the top, and before that row of `out` is written.
    Its outermost columns are zero unless it writes them.
    """
    frames, height, width, outputs = out.shape
    _, rows, columns = block_of(frames, height, width)
    step, across = rows * TILE, -(-width // TILE)
    strip = out.new_zeros(2 + frames, 1 + step + 1, 1 + across * TILE + 1, inputs)
    tiles = strip.unfold(1, SPAN, TILE).unfold(2, SPAN, TILE).movedim(3, -1)
    fill(slice(0, 1), strip[:, -1:, : width + 2])
    for top in range(0, height, step):
        strip[:, :2] = strip[:, -2:]  # each strip overlaps the one above by two rows
        new = min(step, height - top - 1)
        fill(slice(top + 1, top + 1 + new), strip[:, 2 : 2 + new, : width + 2])
        strip[:, 2 + new :] = 0

        target = out[:, top : top + step]
        whole_tiles = target.shape[1:3] == (step, across * TILE)
        pixels = target if whole_tiles else out.new_empty(frames, step, across * TILE, outputs)
        by_tile = pixels.view(frames, rows, TILE, across, TILE, outputs).transpose(2, 3)
        for block, its_pixels in zip(tiles.split(columns, dim=2), by_tile.split(columns, dim=2), strict=True):
            _convolve_tiles(block, in_space, bias, its_pixels)
        if not whole_tiles:
            target.copy_(pixels[:, : target.shape[1], :width])


def _convolve_tiles(tiles: Tensor, in_space: list[InSpace], bias: Tensor, out: Tensor) -> None:
    """[2 + frames, rows, columns, 6, 6, inputs] into [frames, rows, columns, 4, 4, outputs].

    Each pair of output frames comes from four input frames, a to d, through four convolutions in space.
    """
    a, b, c, d = (tiles[start : start + len(out) : 2] for start in range(4))
    first, shared, signed = in_space[0](a, c, -1), in_space[1](b, c, 1).add_(bias), in_space[2](c, b, -1)
    torch.add(first.add_(shared), signed, out=out[0::2])
    torch.sub(in_space[3](d, b, -1).add_(shared), signed, out=out[1::2])
