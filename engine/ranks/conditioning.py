"""From a prompt's tokens to every block's text keys and values, once for each prompt."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from worldreel.engine.kernels import Kernels
from worldreel.engine.models.dit import Dit
from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.ranks.stream import StreamState
from worldreel.engine.shapes import TEXT_ROWS


class Prompts:
    """Only rank 0 holds the text encoder, and not necessarily on its card."""

    def __init__(self, dit: Dit, umt5: Umt5 | None, kernels: Kernels) -> None:
        self.dit, self.umt5, self.kernels = dit, umt5, kernels
        device = None if umt5 is None else umt5.shared.weight.device
        self._lane = torch.cuda.Stream(device) if device and device.type == "cuda" else None

    @torch.no_grad()
    def encode(self, ids: Sequence[int]) -> Tensor:
        """The encoder's rows, on the host. On a card it has a CUDA stream of its own, so chunks go on beside it."""
        if self.umt5 is None:
            return torch.zeros(len(ids), self.dit.shape.text_dim)
        with nullcontext() if self._lane is None else torch.cuda.stream(self._lane):
            return self.umt5(list(ids)).float().cpu()

    def apply(self, stream: StreamState) -> None:
        """Rebuild every block's text keys and values, if the stream has a new prompt."""
        if (encoded := stream.new_text) is None:
            return
        stream.new_text, count, shape, buffers = None, len(encoded), self.dit.shape, stream.buffers
        rows = min(count + 1, TEXT_ROWS) if self.kernels.fold_text else TEXT_ROWS
        text = torch.zeros(1, rows, shape.text_dim, device=buffers.device)
        text[0, :count].copy_(buffers.stage(encoded), non_blocking=True)
        embedded = self.dit.text_embedding(text)
        folded = self.kernels.fold_text_output and shape.suits_output_folding(rows)
        layout = shape.layers, 1 + shape.heads if folded else 2, 1, shape.heads, rows, shape.head_dim
        stream.text_kv = buffers.get("text", layout, embedded.dtype)
        for layer, block in enumerate(self.dit.blocks):
            text_kv = block.cross_attn.keys_values(embedded)
            stream.text_kv[layer] = block.cross_attn.fold_output(text_kv) if folded else text_kv
        stream.text_bias = None
        if rows < TEXT_ROWS:  # the padded rows are all alike, so the last row counts for all of them
            stream.text_bias = F.pad(embedded.new_full((1, 1), math.log(TEXT_ROWS - count)), (count, 0))
