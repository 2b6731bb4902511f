"""One rank's memory, from shapes alone. Weights and streams are counted; the workspace is an estimate."""

from dataclasses import dataclass

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.ledger.vae_layout import decoder_convs, encoder_convs
from worldreel.engine.shapes import RAY_VALUES, TEXT_ROWS, Size, tokens_per_rank, vae_columns


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes."""

    weights: int  # DiT and VAE
    loading: int  # the same at their peak, before any are quantised
    text_encoder: int  # on rank 0, and on its card only if there is room
    stream: int  # for each slot: the KV ring, the text keys and the VAE's history
    workspace: int  # the camera table and a chunk's activations


def plan_memory(spec: ModelSpec, config: EngineConfig, size: Size, cuda: bool) -> MemoryPlan:
    dit, preset, umt5, d = spec.dit, spec.preset, spec.umt5, spec.dit.dim
    fast = config.precision == "fast"
    value, decoder_value = 2 if cuda else 4, 2 if fast else 4
    encoder, decoder = list(encoder_convs(spec.vae)), list(decoder_convs(spec.vae))

    quantisable = 6 * d * d + 2 * d * dit.ffn_dim
    block = (quantisable + (2 + 4 * dit.camera) * d * d) * value
    outside = (dit.text_dim + d + dit.camera * (RAY_VALUES + 2 * d)) * d * value + (dit.freq_dim + 7 * d) * d * 4
    vae = 4 * sum(conv.inputs * conv.outputs * conv.volume for conv in encoder + decoder)
    text_layer = 4 * umt5.num_heads * umt5.d_kv + 3 * umt5.d_ff

    columns = max(vae_columns(size, config.ranks, config.split_vae) or [size.width // 8])
    pixels = columns * size.height // 8
    ring = dit.layers * 2 * preset.window * size.tokens * d // config.ranks * (1 if config.fp8_attention else value)
    history = sum(conv.history * conv.inputs * conv.scale**2 for conv in decoder) * decoder_value
    history += dit.takes_image * sum(conv.history * conv.inputs * conv.scale**2 for conv in encoder) * 4

    tokens = preset.chunk_frames * tokens_per_rank(size, config.ranks)
    largest_activation = max(conv.frames * conv.scale**2 * conv.inputs for conv in decoder) * pixels * 4
    activations = max(4 * largest_activation, tokens * (32 * d + 8 * dit.ffn_dim))
    loading = dit.layers * block + outside + vae
    return MemoryPlan(
        weights=loading - fast * dit.layers * quantisable * (value - 1),
        loading=loading,
        text_encoder=(umt5.vocab_size + umt5.num_layers * text_layer) * umt5.d_model * value,
        stream=ring + dit.layers * 2 * TEXT_ROWS * d * value + history * pixels,
        workspace=dit.camera * dit.layers * 2 * tokens * d * value + activations,
    )
