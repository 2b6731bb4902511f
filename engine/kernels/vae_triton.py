"""One Triton kernel for all that happens between two of the VAE's convolutions."""

import triton
import triton.language as tl
from torch import Tensor

from worldreel.engine.kernels.vae import Terms, VaeKernels


@triton.jit(do_not_specialize=["pixels", "width", "window_width"])
def fill_window_kernel(  # type: ignore[no-untyped-def]
    value, bias, skip, kept, gamma, history, window, pixels, width, window_width,
    FRAMES: tl.constexpr, PAST: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    """A program takes a few pixels through every frame, so no other reads the history that it overwrites."""
    pixel = (tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]).to(tl.int64)
    channel = tl.arange(0, BLOCK)[None, :]
    mask = (pixel < pixels) & (channel < CHANNELS)
    # Rows of the window have gaps between them, for halos.
    place, window_pixels = pixel // width * window_width + pixel % width, pixels // width * window_width
    for frame in tl.static_range(PAST + FRAMES):
        if frame < PAST:
            x = tl.load(history + (pixel + frame * pixels) * CHANNELS + channel, mask=mask).to(tl.float32)
            tl.debug_barrier()
        else:
            source = (pixel + (frame - PAST) * pixels) * CHANNELS + channel
            x = tl.load(value + source, mask=mask, other=0.0).to(tl.float32)
            if skip is not None:
                x += tl.load(skip + source, mask=mask, other=0.0).to(tl.float32)
            if kept is not None:
                tl.store(kept + source, x, mask=mask)
            if bias is not None:
                x += tl.load(bias + channel, mask=channel < CHANNELS, other=0.0).to(tl.float32)
            if gamma is not None:
                length = tl.maximum(tl.sqrt(tl.sum(x * x, axis=1)), 1e-12)[:, None]
                x *= CHANNELS**0.5 / length * tl.load(gamma + channel, mask=channel < CHANNELS).to(tl.float32)
                x *= tl.sigmoid(x)
        tl.store(window + (place + frame * window_pixels) * CHANNELS + channel, x, mask=mask)
        if frame >= FRAMES:
            tl.store(history + (pixel + (frame - FRAMES) * pixels) * CHANNELS + channel, x, mask=mask)


def fill_window(x: Terms, gamma: Tensor | None, history: Tensor | None, window: Tensor, keep: bool = False) -> None:
    frames, height, width, channels = x.value.shape
    block = triton.next_power_of_2(channels)
    pixels, per_program = height * width, max(1, 2048 // block)
    kept = x.value if keep and x.skip is not None else None
    fill_window_kernel[(triton.cdiv(pixels, per_program),)](
        x.value.contiguous(), x.bias, x.skip, kept, gamma, history, window, pixels, width, window.stride(1) // channels,
        frames, len(window) - frames, channels, block, per_program,
    )  # fmt: skip


CUDA_VAE = VaeKernels(fill_window, late_bias=True, half_history=True, encode_singly=True)
