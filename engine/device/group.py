"""The only place that calls collectives. A group of one returns what it is given."""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class Group:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.on_exchange: Callable[[], None] = lambda: None  # called once this rank has done its part to begin one

    def exchange(self, x: Tensor) -> Tensor:
        """Send x[r] to rank r. Row r of the result came from rank r."""
        return self.start_exchange(x, overlap=False)()

    def start_exchange(self, x: Tensor, overlap: bool = True, rows: list[int] | None = None) -> Callable[[], Tensor]:
        """Returns a function that waits for the result. With `overlap`, work queued until then runs beside it.

        `rows` says how many rows of x are traded with each rank, if it is not one with each.
        """
        if self.size == 1:
            return lambda: x
        sent = x.contiguous().view(torch.uint8)  # as bytes, since FP8 is not a collective's type
        received = torch.empty_like(sent)
        in_background = overlap or not x.is_cuda  # gloo would otherwise return only once every rank has joined in
        under_way = dist.all_to_all_single(received, sent, rows, rows, async_op=in_background)
        self.on_exchange()

        def finish() -> Tensor:
            if in_background:
                under_way.wait()
            return received.view(x.dtype)

        return finish

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked."""
        return self.exchange(x.expand(self.size, *x.shape))

    def neighbours(self, left_edge: Tensor, right_edge: Tensor) -> tuple[Tensor, Tensor]:
        """The columns just left and right of this rank's strip. Beyond the picture they are zero."""
        has_left, has_right = self.rank > 0, self.rank < self.size - 1
        if self.size > 1:
            edges = torch.stack([left_edge] * has_left + [right_edge] * has_right)
            rows = [int(abs(other - self.rank) == 1) for other in range(self.size)]
            received = self.start_exchange(edges, overlap=False, rows=rows)()
        left = received[0] if has_left else torch.zeros_like(left_edge)
        right = received[-1] if has_right else torch.zeros_like(right_edge)
        return left, right

    def join_columns(self, x: Tensor, widths: list[int]) -> Tensor:
        """Put the ranks' strips of [frames, height, width, channels] side by side."""
        if self.size == 1:
            return x
        strips = self.gather(F.pad(x, (0, 0, 0, max(widths) - x.shape[2])))
        return torch.cat([strip[:, :, :width] for strip, width in zip(strips, widths, strict=True)], dim=2)
