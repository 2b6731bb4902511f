"""The VAE across ranks: the image condition going in, and the frames coming out."""

import torch
from torch import Tensor

from worldreel.engine.device.graphs import Graphs
from worldreel.engine.device.group import Group
from worldreel.engine.kernels import Kernels
from worldreel.engine.models.dit import from_patches, to_patches
from worldreel.engine.models.vae import Vae, to_bytes
from worldreel.engine.models.vae_layers import VaeState
from worldreel.engine.presets import CONDITION_FRAMES
from worldreel.engine.ranks.stream import Stream
from worldreel.engine.shapes import vae_columns, video_frames


class Pictures:
    def __init__(self, vae: Vae, graphs: Graphs, kernels: Kernels, split: bool) -> None:
        self.vae, self.graphs, self.kernels, self.split = vae, graphs, kernels, split

    def _strip(self, stream: Stream, first: bool) -> tuple[VaeState, slice]:
        """The state for one latent frame, and which latent columns are this rank's."""
        columns = vae_columns(stream.size, stream.group.size, self.split)
        group, columns = (stream.group, columns) if columns else (Group(), [stream.size.width // 8])
        start = sum(columns[: group.rank])
        return VaeState(stream.buffers, first, group, columns, self.kernels), slice(start, start + columns[group.rank])

    def extend_condition(self, stream: Stream) -> int:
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

        frames = range(stream.chunk * count, (stream.chunk + 1) * count)
        for index, frame in enumerate(frames):
            if frame < CONDITION_FRAMES:
                first = frame == 0
                self.graphs.run(("encode", stream.slot, stream.size, first), lambda first=first: encode(first))  # type: ignore[misc]
            stream.condition[index] = latest
        return sum(frame < CONDITION_FRAMES for frame in frames)

    def decode(self, stream: Stream, tokens: Tensor, frames: Tensor, finite: Tensor) -> int:
        """Decode the ranks' latent tokens into `frames`, uint8 [T, H, W, 3]. Returns how many there are."""
        count, first_chunk = stream.spec.preset.chunk_frames, stream.chunk == 0
        length = video_frames(count) if first_chunk else 4 * count

        def decode() -> None:
            everyone = stream.group.gather(tokens.unflatten(0, (count, -1))).transpose(0, 1).flatten(1, 2)
            latents = from_patches(everyone[:, : stream.size.tokens], stream.size.height // 16).movedim(0, -1)
            strips, total = [], tokens.new_zeros(1)
            for index in range(count):
                state, mine = self._strip(stream, first_chunk and index == 0)
                pixels = self.vae.decode(latents[index : index + 1, :, mine].contiguous(), state)
                total += pixels.sum(dtype=torch.float32)  # rounding to bytes would hide a NaN
                strips.append(to_bytes(pixels))
            frames[:length] = state.group.join_columns(torch.cat(strips), [8 * width for width in state.columns])
            finite.copy_(state.group.gather(total).isfinite().all())

        self.graphs.run(("decode", stream.slot, stream.size, first_chunk), decode)
        return length
