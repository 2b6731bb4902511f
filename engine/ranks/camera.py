"""Every block's camera scale and shift. They depend on a frame's move alone, so the latest moves' are kept."""

from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.compiled import compiled
from worldreel.engine.device.graphs import Graphs
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Motion
from worldreel.engine.models.dit import Block, Dit
from worldreel.engine.models.rays import ray_tokens
from worldreel.engine.ranks.stream import StreamState


class Camera(NamedTuple):
    table: Tensor  # [layers, 2, all kept tokens, dim]
    rows: Tensor  # [frames * share]: where in the table a chunk's tokens are


class CameraTable:
    """One for all streams. Each move is computed alone, so that its rounding does not depend on what else is kept."""

    def __init__(self, dit: Dit, workspace: Buffers, graphs: Graphs, kernels: Kernels, capacity: int) -> None:
        self.dit, self.workspace, self.graphs = dit, workspace, graphs
        self.capacity = capacity  # in moves: at least a chunk's
        self.layers = compiled(Block.camera, {1: 0}) if kernels.compile else Block.camera
        self.table = torch.empty(0, 0, 0, 0, 0, dtype=kernels.dtype, device=workspace.device)
        self.places: OrderedDict[tuple, int] = OrderedDict()  # the least recently used first

    def update(self, stream: StreamState, motions: list[Motion]) -> tuple[Camera, int]:
        """What a chunk with these motions reads, and how many moves had to be computed for it."""
        self._make_room(stream.share)
        moves = [(stream.size, stream.intrinsics, motion) for motion in motions]
        for move in filter(self.places.__contains__, moves):
            self.places.move_to_end(move)
        missing = [move for move in dict.fromkeys(moves) if move not in self.places]
        for move in missing:
            full = len(self.places) == self.capacity
            self.places[move] = self.places.popitem(last=False)[1] if full else len(self.places)
            self._compute(stream, move[-1], self._rows(stream, move))
        rows = self.workspace.put("camera rows", torch.cat([self._rows(stream, move) for move in moves]))
        return Camera(self.table.flatten(2, 3), rows), len(missing)

    def _make_room(self, share: int) -> None:
        """A warm-up starts with the largest size, so the table never moves under a graph."""
        if self.table.shape[2] != self.capacity or self.table.shape[3] < share:
            self.table = self.table.new_empty(self.dit.shape.layers, 2, self.capacity, share, self.dit.shape.dim)
            self.places.clear()

    def _rows(self, stream: StreamState, move: tuple) -> Tensor:
        return self.places[move] * self.table.shape[3] + torch.arange(stream.share)

    def _compute(self, stream: StreamState, motion: Motion, rows: Tensor) -> None:
        matrix = self.workspace.put("motion", torch.tensor(motion).view(4, 4))
        rows = self.workspace.put("move rows", rows)
        directions = self.workspace.put("directions", stream.directions)  # so that all slots share a graph

        def compute() -> None:
            tokens = self.dit.embed_camera(ray_tokens(matrix, directions))
            for block, pair in zip(self.dit.blocks, self.table.flatten(2, 3), strict=True):
                for kept, new in zip(pair, self.layers(block, tokens), strict=True):
                    kept.index_copy_(0, rows, new)

        self.graphs.run(("camera", stream.share), compute)
