"""The VAE across ranks: the image condition going in, and the frames coming out."""

import torch
from torch import Tensor

from worldreel.engine.device.graphs import Graphs
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.models.dit import to_patches
from worldreel.engine.models.vae import Vae, to_bytes
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.presets import CONDITION_FRAMES
from worldreel.engine.ranks.stream import StreamState
from worldreel.engine.shapes import vae_columns


class Pictures:
    def __init__(self, vae: Vae, graphs: Graphs, kernels: Kernels, split: bool) -> None:
        self.vae, self.graphs, self.kernels, self.split = vae, graphs, kernels, split

    def _strip(self, stream: StreamState, first: bool) -> tuple[VaeState, slice]:
        """The state for one latent frame, and which latent columns are this rank's."""
        columns = vae_columns(stream.size, stream.group.size, self.split)
        group, columns = (stream.group, columns) if columns else (Group(), [stream.size.width // 8])
        start = sum(columns[: group.rank])
        mine = slice(start, start + columns[group.rank])
        return VaeState(stream.buffers, first, group, columns, self.kernels.vae), mine

    def extend_condition(self, stream: StreamState) -> int:
        """Fill `stream.condition` for its next chunk. Returns how many latent frames were encoded."""
        if stream.image is None:
            return 0
        image, count = stream.image, len(stream.condition)
        latest = stream.buffers.get("latest condition", stream.condition.shape[1:])

        def encode(first: bool) -> None:
            state, mine = self._strip(stream, first)
            strip = image[None, :, 8 * mine.start : 8 * mine.stop]
            pixels = strip if first else strip.new_zeros(4, *strip.shape[1:])  # the image, then mid-grey for ever
            latent = state.group.join_columns(self.vae.encode(pixels, state), state.columns).movedim(-1, 0)
            mask = torch.full_like(latent[:4], float(first))
            latest.copy_(stream.own(to_patches(torch.cat([mask, latent]))[0]))

        before = stream.encoded
        for index in range(count):
            # A restore skips chunks, and the encoder then catches up.
            while stream.encoded < min(stream.chunk * count + index + 1, CONDITION_FRAMES):
                first = stream.encoded == 0
                self.graphs.run(("encode", stream.slot, stream.size, first), lambda first=first: encode(first))  # type: ignore[misc]
                stream.encoded += 1
            stream.condition[index] = latest
        return stream.encoded - before

    def decode(self, stream: StreamState, latent: Tensor, first: bool, frames: Tensor, finite: Tensor) -> int:
        """Decode one latent frame, [1, h, w, 16], into `frames`, uint8 [4, H, W, 3]. Returns how many there are."""
        length = 1 if first else 4

        def decode() -> None:
            state, mine = self._strip(stream, first)
            pixels = self.vae.decode(latent[:, :, mine].contiguous(), state)
            total = pixels.sum(dtype=torch.float32)[None]  # rounding to bytes would hide a NaN
            frames[:length] = state.group.join_columns(to_bytes(pixels), [8 * width for width in state.columns])
            finite.copy_(state.group.gather(total).isfinite().all())

        self.graphs.run(("decode", stream.slot, stream.size, first), decode)
        return length
