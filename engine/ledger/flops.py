"""A chunk's FLOPs, from shapes alone. A multiply-add is 2; biases, norms, softmax, RoPE and activations are 0.

Nominal is the reference ledger's convention, so that runs and systems compare. Executed is what this engine runs.
"""

from dataclasses import dataclass

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.ledger.vae_layout import POST_QUANT, Conv, chosen_decoder_convs, encoder_convs
from worldreel.engine.link.messages import Work
from worldreel.engine.shapes import PATCH_VALUES, RAY_VALUES, TEXT_ROWS, Size, tokens_per_rank, vae_columns


@dataclass
class Count:
    flops_per_chunk_all_ranks: int
    by_family: dict[str, int]
    per_rank: dict[str, int]
    calls_by_family: dict[str, int] | None = None


def _shared(by_family: dict[str, int], calls: dict[str, int], ranks: int) -> Count:
    total = sum(by_family.values())
    return Count(total, by_family, {str(rank): (total + rank) // ranks for rank in range(ranks)}, calls)


def _summed(by_rank: list[dict[str, int]]) -> Count:
    by_family = {family: sum(rank[family] for rank in by_rank) for family in by_rank[0]}
    per_rank = {str(rank): sum(families.values()) for rank, families in enumerate(by_rank)}
    return Count(sum(by_family.values()), by_family, per_rank)


def nominal(spec: ModelSpec, size: Size, ranks: int, chunk: int) -> dict[str, Count]:
    """Five whole forwards with nothing hoisted, and the layers outside the blocks in full on every rank."""
    dit, preset = spec.dit, spec.preset
    d, frames, forwards = dit.dim, preset.chunk_frames, preset.steps + 1
    tokens, keys = frames * size.tokens, preset.visible_frames(chunk) * size.tokens
    block = 6 * d * d + 2 * d * dit.ffn_dim + dit.camera * 4 * d * d
    outside = (4 * dit.in_channels + PATCH_VALUES) * d + dit.camera * (RAY_VALUES * d + 2 * d * d)
    time_mlp = dit.freq_dim * d + 7 * d * d
    dit_flops = {
        "linear": forwards * 2 * (dit.layers * tokens * block + ranks * (tokens * outside + frames * time_mlp)),
        "self_attention": forwards * dit.layers * 4 * tokens * keys * d,
        "cross_attention": forwards * dit.layers * 4 * tokens * TEXT_ROWS * d,
    }
    dit_calls = {
        "linear": ranks * forwards * (dit.layers * (6 + 4 * dit.camera) + 5 + 3 * dit.camera),
        "self_attention": ranks * forwards * dit.layers,
        "cross_attention": ranks * forwards * dit.layers,
    }
    return {"dit": _shared(dit_flops, dit_calls, ranks), "vae": _nominal_decoder(spec, size, ranks, chunk)}


def _nominal_decoder(spec: ModelSpec, size: Size, ranks: int, chunk: int) -> Count:
    """Each convolution in its published form. Every rank counts the attention's two and `POST_QUANT` in full, and the
    latter as one call for the chunk."""
    frames = spec.preset.chunk_frames
    convs = [conv for frame in range(frames) for conv in chosen_decoder_convs(spec, first=chunk == frame == 0)]
    per_pixel = sum(conv.flops * (ranks if conv.attention or conv is POST_QUANT else 1) for conv in convs)
    calls = len(convs) - (0 if spec.tiny_decoder else frames - 1)
    return _shared({"conv": per_pixel * size.area // 64}, {"conv": ranks * calls}, ranks)


def executed(
    spec: ModelSpec,
    size: Size,
    ranks: int,
    chunk: int,
    work: Work,
    split_vae: bool,
    cpu: bool = False,
    fast: bool = False,
) -> dict[str, Count]:
    """Padding tokens count, since they are computed. UMT5 does not, since it may be on another device.

    On a `cpu`, wide convolutions take Winograd's form, but not those of the BF16 decoder of `fast`.
    """
    dit, preset = spec.dit, spec.preset
    d, share = dit.dim, tokens_per_rank(size, ranks)
    tokens, keys = preset.chunk_frames * share, preset.visible_frames(chunk) * size.tokens
    blocks = (preset.steps + 1) * dit.layers - 1  # the commit's last block makes only its keys and values
    per_token = blocks * (6 * d * d + 2 * d * dit.ffn_dim) + 2 * d * d
    per_token += ((preset.steps + 1) * 4 * dit.in_channels + preset.steps * PATCH_VALUES) * d
    camera = work.camera_frames * share * (RAY_VALUES * d + (2 + 4 * dit.layers) * d * d)
    dit_flops = {
        "linear": 2 * (tokens * per_token + camera),
        "self_attention": blocks * 4 * tokens * keys * d,
        "cross_attention": blocks * 4 * tokens * work.text_rows * d,
    }
    text = work.new_prompt * 2 * work.text_rows * (dit.text_dim * d + (1 + 2 * dit.layers) * d * d)

    strips, rows = vae_columns(size, ranks, split_vae), size.height // 8

    def vae_flops(convs: list[Conv], columns: int, winograd: bool) -> dict[str, int]:
        return {
            "conv": sum(conv.executed_flops(rows, columns, strips is not None, winograd) for conv in convs),
            "attention": sum(2 * rows * columns * (size.area // 64) * conv.inputs for conv in convs if conv.attention),
        }

    firsts = [chunk == frame == 0 for frame in range(max(preset.chunk_frames, work.encoded_frames))]
    decoded = [conv for first in firsts[: preset.chunk_frames] for conv in chosen_decoder_convs(spec, first)]
    encoded = [conv for first in firsts[: work.encoded_frames] for conv in encoder_convs(spec.vae, first)]
    widths = strips or [size.width // 8] * ranks
    return {
        "dit": _summed([dit_flops] * ranks),
        "vae": _summed([vae_flops(decoded, columns, cpu and not fast) for columns in widths]),
        "conditioning": _summed([{"linear": text, **vae_flops(encoded, columns, cpu)} for columns in widths]),
    }
