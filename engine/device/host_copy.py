"""A slot's buffers in host memory, from which any slot can take them up at its own addresses."""

from torch import Tensor

from worldreel.engine.device.buffers import Buffers

# A copy from a card lands in pinned memory. Torch rounds each such block up to a power of two and keeps it for reuse,
# so pieces of this size waste little, and fit whatever is parked next.
PIECE_BYTES = 16 * 2**20


class HostCopy:
    """Neither direction waits for the device."""

    def __init__(self, buffers: Buffers) -> None:
        self._shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in buffers.contents().items()}
        self._pieces = {
            name: [piece.to("cpu", non_blocking=True, copy=True) for piece in _split(tensor)]
            for name, tensor in buffers.contents().items()
        }

    def copy_to(self, buffers: Buffers) -> None:
        for name, (shape, dtype) in self._shapes.items():
            for place, piece in zip(_split(buffers.get(name, shape, dtype)), self._pieces[name], strict=True):
                place.copy_(piece, non_blocking=True)


def host_bytes(buffers: Buffers) -> int:
    """What a `HostCopy` of them would take."""
    sizes = [tensor.nbytes for tensor in buffers.contents().values()]
    if buffers.device.type != "cuda":
        return sum(sizes)
    last_pieces = [size % PIECE_BYTES for size in sizes if size % PIECE_BYTES]
    return sum(sizes) + sum(2 ** (size - 1).bit_length() - size for size in last_pieces)


def _split(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).split(PIECE_BYTES // tensor.element_size())
