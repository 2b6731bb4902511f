"""A chunk's FLOPs, from shapes alone. A multiply-add is 2; biases, norms, softmax, RoPE and activations are 0.

Nominal is the reference ledger's convention, so that runs and systems compare. Executed is what this engine runs.
"""

from dataclasses import dataclass

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.upscaler import UpscalerFile, frames_for_rank
from worldreel.engine.ledger.vae_layout import Conv, chosen_decoder_convs, encoder_convs, post_quant
from worldreel.engine.link.messages import Work
from worldreel.engine.shapes import KEY_PLACES, RAY_VALUES, TEXT_ROWS, Grid, Size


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
    """Five whole forwards with nothing hoisted, and the layers outside the blocks in full on every rank.

    An action adapter counts as nothing, since it is a constant for each set of keys.
    """
    dit, preset, grid = spec.dit, spec.preset, spec.grid(size)
    d, frames, forwards = dit.dim, preset.chunk_frames, preset.steps + 1
    video, keys = frames * grid.tokens, preset.visible_keys(chunk, grid.tokens)
    tokens = video + (preset.reference_tokens if chunk == 0 else 0)
    block = 6 * d * d + 2 * d * dit.ffn_dim + dit.camera * 4 * d * d
    outside = (4 * dit.in_channels + dit.patch_values) * d + dit.camera * (RAY_VALUES * d + 2 * d * d)
    time_mlp = dit.freq_dim * d + 7 * d * d
    dit_flops = {
        "linear": forwards * 2 * (dit.layers * tokens * block + ranks * (video * outside + frames * time_mlp)),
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
    """Each convolution in its published form. Every rank counts the attention's two and `post_quant` in full, and the
    latter as one call for the chunk."""
    frames = spec.preset.chunk_frames
    convs = [conv for frame in range(frames) for conv in chosen_decoder_convs(spec, first=chunk == frame == 0)]
    per_pixel = sum(conv.flops * (ranks if conv.attention or conv == post_quant(spec.vae) else 1) for conv in convs)
    calls = len(convs) - (0 if spec.tiny_decoder else frames - 1)
    return _shared({"conv": per_pixel * spec.grid(size).pixels}, {"conv": ranks * calls}, ranks)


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

    On a `cpu`, wide convolutions take Winograd's form, and a short prompt's values take in cross-attention's output
    layer. Neither is done in the BF16 of `fast`.
    """
    dit, preset, grid = spec.dit, spec.preset, spec.grid(size)
    d, share = dit.dim, grid.tokens_per_rank(ranks)
    video, keys = preset.chunk_frames * share, preset.visible_keys(chunk, grid.tokens)
    references = -(-preset.reference_tokens // ranks) if chunk == 0 else 0
    tokens = video + references
    blocks = (preset.steps + 1) * dit.layers - 1  # the commit's last block makes only its keys and values
    folded = cpu and not fast and dit.suits_output_folding(work.text_rows)
    per_token = blocks * ((6 - folded) * d * d + 2 * d * dit.ffn_dim) + 2 * d * d
    per_token += preset.steps * dit.patch_values * d
    embedding = video * ((preset.steps + 1) * 4 * dit.in_channels + dit.keys * KEY_PLACES**2) * d
    camera = work.camera_frames * share * (RAY_VALUES * d + (2 + 4 * dit.layers) * d * d)
    dit_flops = {
        "linear": 2 * (tokens * per_token + embedding + camera),
        "self_attention": blocks * 4 * tokens * keys * d,
        "cross_attention": blocks * 2 * tokens * work.text_rows * (1 + (dit.heads if folded else 1)) * d,
    }
    text_layers = 1 + dit.layers * (2 + folded * dit.heads)
    text = work.new_prompt * 2 * work.text_rows * (dit.text_dim * d + text_layers * d * d)
    views = bool(work.encoded_references) * 2 * references * 4 * dit.in_channels * d

    def as_run(convs: list[Conv], first: bool) -> list[Conv]:
        """A CPU leaves out the two taps in time that meet the zeros before a stream's first frame."""
        return [conv._replace(volume=9) if cpu and first and conv.volume == 27 else conv for conv in convs]

    firsts = [chunk == frame == 0 for frame in range(max(preset.chunk_frames, work.encoded_frames))]
    decoded = [
        conv for first in firsts[: preset.chunk_frames] for conv in as_run(chosen_decoder_convs(spec, first), first)
    ]
    encoded = [
        conv for first in firsts[: work.encoded_frames] for conv in as_run(encoder_convs(spec.vae, first), first)
    ]
    encoded_views = work.encoded_references * encoder_convs(spec.vae, first=True)
    image = _vae_flops(encoded, grid, ranks, split_vae, cpu)
    reference_images = _vae_flops(encoded_views, spec.reference_grid, ranks, split_vae, cpu)
    conditioning = [
        {"linear": text + views} | {family: one[family] + other[family] for family in one}
        for one, other in zip(image, reference_images, strict=True)
    ]
    return {
        "dit": _summed([dit_flops] * ranks),
        "vae": _summed(_vae_flops(decoded, grid, ranks, split_vae, cpu and not fast)),
        "conditioning": _summed(conditioning),
    }


def upscaling(upscaler: UpscalerFile, size: Size, ranks: int, chunk: int, chunk_frames: int) -> Count:
    """The same for every factor. The reference ledger has no upscaler, so it has no nominal count."""
    counts = [1 if chunk == frame == 0 else 4 for frame in range(chunk_frames)]

    def frames_of(rank: int) -> int:
        return sum(len(frames_for_rank(count, ranks, rank)) for count in counts)

    return _summed([{"conv": 2 * upscaler.weights * size.area * frames_of(rank)} for rank in range(ranks)])


def _vae_flops(convs: list[Conv], grid: Grid, ranks: int, split: bool, winograd: bool) -> list[dict[str, int]]:
    """For each rank's strip of a picture."""
    strips, rows = grid.vae_columns(ranks, split), grid.rows
    return [
        {
            "conv": sum(conv.executed_flops(rows, columns, strips is not None, winograd) for conv in convs),
            "attention": sum(2 * rows * columns * grid.pixels * conv.inputs for conv in convs if conv.attention),
        }
        for columns in strips or [grid.columns] * ranks
    ]
