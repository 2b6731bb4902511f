"""The VAE's kernels against their definitions: on the GPU if there is one, or else in Triton's interpreter."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.in_process import error
from worldreel.engine.kernels import vae, winograd
from worldreel.engine.kernels.vae import Terms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "frames, channels, halo, dtype, history_dtype, given",
    [
        (4, 96, 1, torch.float32, torch.float16, "bias skip gamma keep"),
        (1, 384, 0, torch.float32, torch.float32, "bias gamma"),
        (2, 8, 1, torch.bfloat16, torch.bfloat16, "bias skip gamma"),
        (1, 3, 0, torch.float32, torch.float32, ""),
        (2, 192, 1, torch.float32, None, "bias skip"),
    ],
)
def test_fill_window(frames, channels, halo, dtype, history_dtype, given):
    fused = pytest.importorskip("worldreel.engine.kernels.vae_triton", reason="Triton exists only for Linux")

    def run(fill_window, work_dtype):
        torch.manual_seed(0)
        value, skip, past = (torch.randn(count, 3, 5, channels).to(dtype) for count in (frames, frames, 2))
        value[0, 0, 0] = 0
        parts = dict(zip(("bias", "gamma"), torch.randn(2, channels).to(dtype), strict=True), skip=skip, value=value)
        parts = {name: part.to(DEVICE, work_dtype) for name, part in parts.items() if name in f"value {given}"}
        history = past.to(DEVICE, history_dtype) if history_dtype else None
        window = parts["value"].new_full((frames + 2 * bool(history_dtype), 3, 5 + 2 * halo, channels), 9)
        x = Terms(parts["value"], parts.get("bias"), parts.get("skip"))
        fill_window(x, parts.get("gamma"), history, window[:, :, halo : halo + 5], "keep" in given)
        return window.to(dtype), history, x.value if "keep" in given else None

    torch.testing.assert_close(run(fused.fill_window, dtype), run(vae.fill_window, torch.float32))


@pytest.mark.parametrize("library", [winograd.through_blas, winograd.through_onednn])
@pytest.mark.parametrize(
    "frames, height, width, halo",
    [(4, 8, 12, 0), (2, 1, 1, 1), (2, 6, 5, 1), (4, 18, 150, 0), (4, 5, 1041, 1), (2, 23, 120, 1)],
)
def test_winograd_equals_the_direct_convolution(frames, height, width, halo, library):
    """Among the sizes are part tiles, several strips of which the last is short, and rows of several blocks."""
    torch.manual_seed(0)
    window, weight = torch.randn(2 + frames, height, width + 2 * halo, 8), torch.randn(12, 8, 3, 3, 3)
    bias = torch.randn(12)
    direct = F.conv3d(window.movedim(-1, 0).double(), weight.double(), bias.double(), padding=(0, 1, 1 - halo))
    in_space = winograd.prepare(weight, library, math.prod(winograd.block_of(frames, height, width)))
    out = torch.full((frames, height, width, 12), torch.nan)

    def fill(rows, strip):
        assert out[:, rows].isnan().all()  # so the result may take the input's place
        strip[:, :, 1 - halo : 1 + width + halo] = window[:, rows]

    winograd.convolve(fill, 8, in_space, bias, out)
    assert error(out, direct.movedim(0, -1)) < 2e-6
