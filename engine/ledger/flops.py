"""A chunk's FLOPs, from shapes alone. A multiply-add is 2; biases, norms, softmax, RoPE and activations are 0.

Nominal is the reference ledger's convention, so that runs and systems compare. Executed is what this engine runs.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.ledger.vae_layout import POST_QUANT, Conv, decoder_convs, encoder_convs
from worldreel.engine.link.messages import Work
from worldreel.engine.shapes import PATCH_VALUES, RAY_VALUES, TEXT_ROWS, Size, VaeShape, tokens_per_rank, vae_columns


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
    convs = [conv for frame in range(frames) for conv in decoder_convs(spec.vae, first=chunk == frame == 0)]
    per_pixel = sum(conv.flops * (ranks if conv.attention else 1) for conv in convs) + ranks * frames * POST_QUANT.flops
    vae = _shared({"conv": per_pixel * size.area // 64}, {"conv": ranks * (len(convs) + 1)}, ranks)
    return {"dit": _shared(dit_flops, dit_calls, ranks), "vae": vae}


def executed(spec: ModelSpec, size: Size, ranks: int, chunk: int, work: Work, split_vae: bool) -> dict[str, Count]:
    """Padding tokens count, since they are computed. UMT5 does not, since it may be on another device."""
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

    def vae_flops(convs: Callable[[VaeShape, bool], Iterator[Conv]], frames: int, columns: int) -> Counter[str]:
        flops, pixels = Counter({"conv": 0, "attention": 0}), columns * size.height // 8
        for frame in range(frames):
            for conv in convs(spec.vae, chunk == frame == 0):
                flops["conv"] += conv.flops * pixels
                flops["attention"] += conv.attention * 2 * pixels * (size.area // 64) * conv.inputs
        return flops

    decoder, conditioning = [], []
    for columns in vae_columns(size, ranks, split_vae) or [size.width // 8] * ranks:
        decoder.append(vae_flops(decoder_convs, preset.chunk_frames, columns))
        decoder[-1]["conv"] += preset.chunk_frames * POST_QUANT.flops * columns * size.height // 8
        conditioning.append({"linear": text, **vae_flops(encoder_convs, work.encoded_frames, columns)})
    return {
        "dit": _summed([dit_flops] * ranks),
        "vae": _summed([dict(flops) for flops in decoder]),
        "conditioning": _summed(conditioning),
    }
