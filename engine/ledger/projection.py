"""A steady chunk's time on a card, from shapes and the cost model. `make rehearse` checks it against the code."""

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.ledger.cost import HOST_MS, arithmetic_ms, exchanges_ms, passes_ms
from worldreel.engine.ledger.memory import FP8_CAPABILITY
from worldreel.engine.ledger.peaks import Card
from worldreel.engine.ledger.vae_layout import chosen_decoder_convs
from worldreel.engine.shapes import TEXT_ROWS, Size, tokens_per_rank, vae_columns

# Outside matmuls, attention and convolutions, as the rehearsal counts them.
BLOCK_BYTES = 63  # for each value of a block's input
FP8_FFN_BYTES = 3  # more, for each of its hidden values, which are quantised in a pass of their own
CAMERA_BYTES = 21  # for each value of a block's camera input
DECODER_PASSES = 3  # over each convolution's input


def project_chunk(spec: ModelSpec, config: EngineConfig, size: Size, card: Card) -> dict[str, float]:
    """Milliseconds by part. The window is full, and every camera move is new."""
    return _dit_ms(spec, config, size, card) | {"decoder": _decoder_ms(spec, config, size, card), "host": HOST_MS}


def _dit_ms(spec: ModelSpec, config: EngineConfig, size: Size, card: Card) -> dict[str, float]:
    dit, preset, ranks, d = spec.dit, spec.preset, config.ranks, spec.dit.dim
    fp8 = config.precision == "fast" and card.capability >= FP8_CAPABILITY
    attention_type, attention_value = ("fp8", 1) if config.fp8_attention and card.fp8 else ("bf16", 2)
    rows = preset.chunk_frames * tokens_per_rank(size, ranks)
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
    return {
        "matmuls": blocks * matmul_ms(6 * d + 2 * dit.ffn_dim),
        "attention": blocks
        * (attention_ms(preset.window * size.tokens, attention_type) + attention_ms(TEXT_ROWS, "bf16")),
        "passes": blocks * passes_ms(card, BLOCK_BYTES * values + fp8 * FP8_FFN_BYTES * rows * dit.ffn_dim),
        "exchanges": blocks * (inward + sending_ms(2)),
        "camera": dit.camera * dit.layers * (matmul_ms(4 * d) + passes_ms(card, CAMERA_BYTES * values)),
    }


def _decoder_ms(spec: ModelSpec, config: EngineConfig, size: Size, card: Card) -> float:
    number_type, value = ("bf16", 2) if config.precision == "fast" else ("tf32", 4)
    strips = vae_columns(size, config.ranks, config.split_vae)
    rows, columns, ms = size.height // 8, max(strips or [size.width // 8]), 0.0
    for conv in chosen_decoder_convs(spec):
        column_bytes = conv.frames * conv.scale * rows * conv.inputs * value
        ms += arithmetic_ms(card, "conv", number_type, conv.executed_flops(rows, columns, bool(strips), False))
        ms += passes_ms(card, DECODER_PASSES * column_bytes * conv.scale * columns)
        if strips and conv.volume >= 9:  # both edges go to every rank
            ms += exchanges_ms(card, 2 * (config.ranks - 1) * column_bytes)
    return spec.preset.chunk_frames * ms
