"""The only place that calls collectives. A group of one returns what it is given."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Group:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def exchange(self, x: Tensor) -> Tensor:
        """Send x[r] to rank r. Row r of the result came from rank r."""
        return self.start_exchange(x, overlap=False)()

    def start_exchange(self, x: Tensor, overlap: bool = True) -> Callable[[], Tensor]:
        """Returns a function that waits for the result. With `overlap`, work queued until then runs beside it."""
        if self.size == 1:
            return lambda: x
        sent = x.contiguous().view(torch.uint8)  # as bytes, since FP8 is not a collective's type
        received = torch.empty_like(sent)
        under_way = dist.all_to_all_single(received, sent, async_op=overlap)

        def finish() -> Tensor:
            if overlap:
                under_way.wait()
            return received.view(x.dtype)

        return finish

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked."""
        return self.exchange(x.expand(self.size, *x.shape))

    def neighbours(self, left_edge: Tensor, right_edge: Tensor) -> tuple[Tensor, Tensor]:
        """The columns just left and right of this rank's strip. Beyond the picture they are zero."""
        edges = self.gather(torch.stack([left_edge, right_edge]))
        left = edges[self.rank - 1, 1] if self.rank > 0 else torch.zeros_like(left_edge)
        right = edges[self.rank + 1, 0] if self.rank < self.size - 1 else torch.zeros_like(right_edge)
        return left, right

    def join_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Put the ranks' strips of [frames, height, width, channels] side by side."""
        if self.size == 1:
            return x
        strips = self.gather(F.pad(x, (0, 0, 0, max(widths) - x.shape[2])))
        return torch.cat([strip[:, :, :width] for strip, width in zip(strips, widths, strict=True)], dim=2)
