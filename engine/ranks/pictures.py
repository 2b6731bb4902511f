"""The VAE across ranks: pictures going in, and the frames coming out."""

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
from worldreel.engine.shapes import Grid


class Pictures:
    def __init__(self, vae: Vae, graphs: Graphs, kernels: Kernels, split: bool) -> None:
        self.vae, self.graphs, self.kernels, self.split = vae, graphs, kernels, split

    def _strip(self, stream: StreamState, grid: Grid, first: bool) -> tuple[VaeState, slice]:
        """The state for one latent frame, and which latent columns are this rank's."""
        columns = grid.vae_columns(stream.group.size, self.split)
        group, columns = (stream.group, columns) if columns else (Group(), [grid.columns])
        start = sum(columns[: group.rank])
        mine = slice(start, start + columns[group.rank])
        return VaeState(stream.buffers, first, group, columns, self.kernels.vae), mine

    def _encode(self, stream: StreamState, image: Tensor, grid: Grid, first: bool) -> Tensor:
        """One latent frame, [channels, 1, h, w], of a video that is the image and then mid-grey for ever."""
        state, mine = self._strip(stream, grid, first)
        strip = image[None, :, grid.latents.stride * mine.start : grid.latents.stride * mine.stop]
        pixels = strip if first else strip.new_zeros(4, *strip.shape[1:])
        return state.group.join_columns(self.vae.encode(pixels, state), state.columns).movedim(-1, 0)

    def encode_image(self, stream: StreamState) -> int:
        """Prepare what the stream's next chunk takes from its image. Returns how many latent frames were encoded."""
        if (image := stream.image) is None:
            return 0
        if not stream.spec.dit.image_is_frame:
            return self._extend_condition(stream, image)
        if not stream.starts_with_image:
            return 0

        def encode() -> None:
            stream.first_frame.copy_(stream.own(to_patches(self._encode(stream, image, stream.grid, first=True))[0]))

        self.graphs.run(("encode", stream.slot, stream.size), encode)
        return 1

    def encode_references(self, stream: StreamState, images: Tensor) -> Tensor:
        """From uint8 [slots, side, side, 3] to this rank's share of their tokens, as patches."""
        pixels = stream.buffers.stage(images).to(stream.buffers.device, non_blocking=True) / 127.5 - 1
        latents = [self._encode(stream, image, stream.spec.reference_grid, first=True) for image in pixels]
        return stream.own(to_patches(torch.cat(latents, dim=1)).flatten(0, 1))

    def _extend_condition(self, stream: StreamState, image: Tensor) -> int:
        """Fill `stream.condition`."""
        count = len(stream.condition)
        latest = stream.buffers.get("latest condition", stream.condition.shape[1:])

        def encode(first: bool) -> None:
            latent = self._encode(stream, image, stream.grid, first)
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

    def free_encoder(self, stream: StreamState, last_chunk: bool) -> None:
        """Let go of the encoder's history once it has no more to encode. At 832x480 that is 2 GB."""
        if self.kernels.vae.free_encoder_history and (last_chunk or stream.encoded == CONDITION_FRAMES):
            stream.buffers.free(self.vae.encoder.modules())

    def decode(self, stream: StreamState, latent: Tensor, first: bool, frames: Tensor, finite: Tensor) -> int:
        """Decode one latent frame, [1, h, w, channels], into `frames`, uint8 [4, H, W, 3]. Returns their count."""
        length = 1 if first else 4

        def decode() -> None:
            state, mine = self._strip(stream, stream.grid, first)
            pixels = self.vae.decode(latent[:, :, mine].contiguous(), state)
            total = pixels.sum(dtype=torch.float32)[None]  # rounding to bytes would hide a NaN
            widths = [stream.grid.latents.stride * columns for columns in state.columns]
            frames[:length] = state.group.join_columns(to_bytes(pixels), widths)
            finite.copy_(state.group.gather(total).isfinite().all())

        self.graphs.run(("decode", stream.slot, stream.size, first), decode)
        return length
