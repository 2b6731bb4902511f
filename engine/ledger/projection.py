"""A steady chunk's time on a card, from shapes and the cost model. `make rehearse` checks it against the code."""

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.upscaler import UpscalerFile, frames_for_rank
from worldreel.engine.config import EngineConfig
from worldreel.engine.ledger.cost import HOST_MS, LAUNCH_MS, arithmetic_ms, exchanges_ms, passes_ms
from worldreel.engine.ledger.memory import FP8_CAPABILITY
from worldreel.engine.ledger.peaks import Card
from worldreel.engine.ledger.vae_layout import chosen_decoder_convs
from worldreel.engine.shapes import TEXT_ROWS, Size, fp8_splits

# Outside matmuls, attention and convolutions, as the rehearsal counts them.
BLOCK_BYTES = 63  # for each value of a block's input
FP8_FFN_BYTES = 3  # more, for each of its hidden values, which are quantised in a pass of their own
CAMERA_BYTES = 21  # for each value of a block's camera input
DECODER_PASSES = 3  # over each convolution's input
UPSCALER_PASSES = 4  # over each convolution's output: its bias and its activation both read and write it
UPSCALED_BYTES = 45  # for each value of a large frame, from the last convolution to the gathered bytes
BLOCK_LAUNCHES, FP8_LAUNCHES = 17, 2  # the kernels of a block, and those that FP8 matmuls add
CAMERA_LAUNCHES = 10  # for each block and latent frame
CONV_LAUNCHES, HALO_LAUNCHES = 3, 4.5  # for each of the decoder's convolutions, and more if it is split by width


def project_chunk(spec: ModelSpec, config: EngineConfig, size: Size, card: Card) -> dict[str, float]:
    """Milliseconds by part. The window is full, and every camera move is new. An upscaler is used in full."""
    parts = _dit_ms(spec, config, size, card) | {"decoder": _decoder_ms(spec, config, size, card)}
    if spec.upscaler:
        parts["upscaler"] = spec.preset.chunk_frames * _upscaler_ms(spec.upscaler, config, size, card)
    return parts | {"host": HOST_MS}


def _dit_ms(spec: ModelSpec, config: EngineConfig, size: Size, card: Card) -> dict[str, float]:
    dit, preset, ranks, d = spec.dit, spec.preset, config.ranks, spec.dit.dim
    fp8 = config.precision == "fast" and card.capability >= FP8_CAPABILITY
    attention_value = 1 if config.fp8_attention else 2
    # SageAttention multiplies in eight bits too, and is assumed to be as fast as FP8.
    attention_type = "fp8" if card.fp8 and (config.fp8_attention or config.attention == "sage") else "bf16"
    grid = spec.grid(size)
    rows = preset.chunk_frames * grid.tokens_per_rank(ranks)
    blocks, values = (preset.steps + 1) * dit.layers - 1, rows * d  # the commit's last block hardly runs

    def matmul_ms(columns: int) -> float:
        return arithmetic_ms(card, "linear", "fp8" if fp8 else "bf16", 2 * values * columns, rows)

    def attention_ms(keys: int, number_type: str) -> float:
        return arithmetic_ms(card, "attention", number_type, 4 * values * keys)

    def sending_ms(value_bytes: int) -> float:
        return exchanges_ms(card, value_bytes * values * (ranks - 1) / ranks) if ranks > 1 else 0

    inward = sending_ms(3 * attention_value)
    if config.overlap:  # k and v travel during q's matmul and packing, and q while they are stored
        kv_late = max(0, sending_ms(2 * attention_value) - matmul_ms(d) - passes_ms(card, 4 * values))
        inward = kv_late + max(0, sending_ms(attention_value) - passes_ms(card, 4 * attention_value * values))
    window_keys = preset.reference_tokens + preset.window * grid.tokens
    block_bytes = BLOCK_BYTES * values + fp8 * FP8_FFN_BYTES * rows * dit.ffn_dim
    if config.fp8_attention:  # each part's result is written in fp32, and read again to be merged
        block_bytes += fp8_splits(window_keys) * 2 * 4 * values
    launches = blocks * (BLOCK_LAUNCHES + fp8 * FP8_LAUNCHES)
    launches += dit.camera * dit.layers * preset.chunk_frames * CAMERA_LAUNCHES
    return {
        "matmuls": blocks * matmul_ms(6 * d + 2 * dit.ffn_dim),
        "attention": blocks * (attention_ms(window_keys, attention_type) + attention_ms(TEXT_ROWS, "bf16")),
        "passes": blocks * passes_ms(card, block_bytes),
        "launches": launches * LAUNCH_MS,
        "exchanges": blocks * (inward + sending_ms(2)),
        "camera": dit.camera * dit.layers * (matmul_ms(4 * d) + passes_ms(card, CAMERA_BYTES * values)),
    }


def _decoder_ms(spec: ModelSpec, config: EngineConfig, size: Size, card: Card) -> float:
    number_type, value = ("bf16", 2) if config.half_decoder else ("tf32", 4)
    grid = spec.grid(size)
    strips = grid.vae_columns(config.ranks, config.split_vae)
    rows, columns, ms = grid.rows, max(strips or [grid.columns]), 0.0
    for conv in chosen_decoder_convs(spec):
        column_bytes = conv.frames * conv.scale * rows * conv.inputs * value
        ms += arithmetic_ms(card, "conv", number_type, conv.executed_flops(rows, columns, bool(strips), False))
        ms += passes_ms(card, DECODER_PASSES * column_bytes * conv.scale * columns) + CONV_LAUNCHES * LAUNCH_MS
        if strips and conv.volume >= 9:  # an edge goes to each neighbour
            ms += exchanges_ms(card, min(2, config.ranks - 1) * column_bytes) + HALO_LAUNCHES * LAUNCH_MS
    return spec.preset.chunk_frames * ms


def _upscaler_ms(upscaler: UpscalerFile, config: EngineConfig, size: Size, card: Card) -> float:
    """For one latent frame, on the rank that has the most of its frames."""
    number_type, value = ("bf16", 2) if config.half_decoder else ("tf32", 4)
    pixels = len(frames_for_rank(4, config.ranks)) * size.area
    large_values, ms = 3 * upscaler.scale**2 * pixels, 0.0
    for inputs, outputs in upscaler.convs:  # so narrow that memory may be the limit
        arithmetic = arithmetic_ms(card, "conv", number_type, 2 * 9 * inputs * outputs * pixels)
        ms += max(arithmetic, passes_ms(card, (inputs + outputs) * value * pixels))
        ms += passes_ms(card, UPSCALER_PASSES * outputs * value * pixels)
    if config.ranks > 1:
        ms += exchanges_ms(card, (config.ranks - 1) * large_values)
    return ms + passes_ms(card, UPSCALED_BYTES * large_values)
