"""The upscaler across ranks. Every rank has all of a latent frame's pixels, so they share it out frame by frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from worldreel.engine.checkpoints.upscaler import frames_for_rank
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.graphs import Graphs
from worldreel.engine.device.group import Group
from worldreel.engine.models.upscaler import Upscaler


class Upscaling:
    """It remembers nothing of a stream, so one graph serves every slot, and a restore does not run it."""

    def __init__(self, upscaler: Upscaler, workspace: Buffers, graphs: Graphs, group: Group) -> None:
        self.upscaler, self.workspace, self.graphs, self.group = upscaler, workspace, graphs, group

    def enlarge(self, frames: Tensor, factor: int) -> Tensor:
        """`frames` are the workspace's, uint8 [T, H, W, 3]. So is the result, with sides `factor` times as long."""
        count, height, width, _ = frames.shape
        result = self.workspace.get("upscaled frames", (count, factor * height, factor * width, 3), torch.uint8)
        most = len(frames_for_rank(count, self.group.size))

        def enlarge() -> None:
            made = result.new_empty(most, height, factor, width, factor, 3)
            for place, index in enumerate(frames_for_rank(count, self.group.size, self.group.rank)):
                made[place] = self._enlarge_frame(frames[index], factor)
            result.copy_(self.group.gather(made).flatten(0, 1)[:count].view_as(result))

        self.graphs.run(("upscale", frames.shape, factor), enlarge)
        return result

    def _enlarge_frame(self, frame: Tensor, factor: int) -> Tensor:
        """uint8 [H, factor, W, factor, 3]. Pixels are put in their places last, when each is only a byte."""
        squares = self.upscaler(frame[None].movedim(-1, 1) / 255)[0].clamp_(0, 1)
        if factor < self.upscaler.scale:
            squares = F.avg_pool2d(squares.flatten(0, 1), self.upscaler.scale // factor).unflatten(0, frame.shape[:2])
        colours = squares.mul_(255).round_().byte().unbind(2)
        return torch.stack(colours, dim=-1).transpose(1, 2)
