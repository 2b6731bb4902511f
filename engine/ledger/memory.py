"""One rank's memory, from shapes alone, and how a card with so much free is used. `make rehearse` checks both."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.upscaler import UpscalerFile, frames_for_rank
from worldreel.engine.config import EngineConfig
from worldreel.engine.inputs.photo_sizes import sizes_to_warm
from worldreel.engine.ledger.vae_layout import WINOGRAD_POINTS, Conv, chosen_decoder_convs, encoder_convs
from worldreel.engine.shapes import (
    KEY_PLACES,
    KEY_SETS,
    RAY_VALUES,
    TEXT_ROWS,
    UMT5_XXL,
    Grid,
    Size,
    fp8_splits,
    time_channels,
)

MIB = 2**20
FP8_CAPABILITY = (8, 9)
MOST_DEFAULT_SLOTS = 4  # streams share the ranks' time, so more slots mostly mean slower streams
MOST_MOVES = 16  # camera tables worth keeping: enough for the keys that a player uses
ADAPTER_COLUMNS = 88_064  # of the action adapter's weights, which are held only until its table is made
VAE_ACTIVATIONS = 7  # its peak, holes included, in units of its largest activation
# The same for Wan 2.2's decoder, whose largest is twice as wide as the layers after it: on one rank, and on a strip.
WAN22_ACTIVATIONS, WAN22_STRIP_ACTIVATIONS = 2.75, 4
ODDMENT_BYTES = 400_000_000  # small tensors, and holes between large ones
TEXT_WORK_BYTES = 300_000_000  # the text encoder's activations, on a CUDA stream that keeps its own
# Allowances for what torch's allocator does not see: libraries' code and scratch space, NCCL, and recorded graphs.
LIBRARY_BYTES, NCCL_BYTES, SLOT_GRAPH_BYTES = 1_000_000_000, 1_000_000_000, 400_000_000


@dataclass(frozen=True)
class MemoryPlan:
    """In bytes."""

    weights: int  # DiT, VAE and upscaler
    loading: int  # the same at their peak, while the largest tensor is converted
    text_encoder: int  # on rank 0, and on its card only if there is room
    stream: int  # for each slot: the KV ring, the text keys, the image and the VAE's history
    workspace: int  # a chunk's camera tables and activations
    prompt_layers: int  # the part of the weights that runs once for each prompt, and can wait on the host
    graphs: int  # the part of the workspace that graphs keep for themselves
    camera_move: int  # for each further move whose table is kept


def plan_memory(
    spec: ModelSpec, config: EngineConfig, size: Size, cuda: bool, capability: tuple[int, int] = FP8_CAPABILITY
) -> MemoryPlan:
    """`size` is the largest that is served. A card also holds the sizes that photographs get."""
    dit, preset, grid, d = spec.dit, spec.preset, spec.grid(size), spec.dit.dim
    fast = config.precision == "fast"
    value, decoder_value = 2 if cuda or fast else 4, 2 if config.half_decoder else 4
    matmul_value = 1 if fast and cuda and capability >= FP8_CAPABILITY else value
    encoder, decoder = encoder_convs(spec.vae), chosen_decoder_convs(spec)

    def matrices(value_bytes: int, *columns: int) -> int:
        return sum(_allocated(d * each * value_bytes) if cuda else d * each * value_bytes for each in columns)

    prompt_layers = matrices(value, dit.text_dim, d, *[d, d] * dit.layers) + matrices(4, dit.freq_dim, d, 6 * d)
    block = matrices(matmul_value, 3 * d, *[d] * (3 + 4 * dit.camera), dit.ffn_dim, dit.ffn_dim)
    weights = prompt_layers + dit.layers * block + dit.camera * matrices(value, RAY_VALUES, d, d)
    weights += dit.keys * matrices(value, KEY_SETS * KEY_PLACES**2)
    weights += _conv_weights(encoder, 4, cuda) + _conv_weights(decoder, decoder_value, cuda)
    # Random weights stand in for the published ones, so they leave the room that its encoder would need.
    umt5 = UMT5_XXL if cuda and spec.files is None else spec.umt5
    text_layer = 4 * umt5.num_heads * umt5.d_kv + 3 * umt5.d_ff

    sizes = sizes_to_warm(spec, size) if cuda else [size]
    pixels = max(_strip_pixels(spec.grid(each), config) for each in sizes)
    token_bytes = dit.layers * d // config.ranks * (1 if config.fp8_attention else value)  # of its keys, in the cache
    ring = 2 * (preset.reference_tokens + preset.window * grid.tokens) * token_bytes
    histories = [conv.history_bytes(decoder_value, cuda) * pixels for conv in decoder]
    histories += dit.takes_image * [conv.history_bytes(4, cuda) * pixels for conv in encoder]
    buffers = [ring, dit.layers * 2 * TEXT_ROWS * d * value, dit.takes_image * 3 * 4 * size.area, *histories]
    references = -(-preset.reference_tokens // config.ranks)
    if references:  # their tokens, and a copy of their keys' channels for time
        buffers += [
            references * d * 4,
            preset.reference_tokens * token_bytes * time_channels(dit.head_dim) // dit.head_dim,
        ]

    share = grid.tokens_per_rank(config.ranks)
    camera_move = dit.camera * dit.layers * 2 * share * d * value
    batched = [conv for conv in encoder if conv.scale < 8 or not cuda]  # a card encodes at full size frame by frame
    largest = max(_largest_activation(decoder) * decoder_value, dit.takes_image * _largest_activation(batched) * 4)
    tokens = preset.chunk_frames * share + references
    at_once: float = VAE_ACTIVATIONS
    if spec.vae.version == "2.2" and not spec.tiny_decoder:
        at_once = WAN22_STRIP_ACTIVATIONS if grid.vae_columns(config.ranks, config.split_vae) else WAN22_ACTIVATIONS
    activations = max(int(at_once * largest * pixels), tokens * (32 * d + 8 * dit.ffn_dim))
    if config.fp8_attention:  # its parts' results are one fp32 tensor, too large for the holes that the others leave
        activations += fp8_splits(preset.reference_tokens + preset.window * grid.tokens) * tokens * d * 4
    upscaled_frames = 0
    if upscaler := spec.upscaler:
        weights += upscaler.weights * decoder_value
        upscaled_frames = 4 * 3 * upscaler.scale**2 * size.area
        activations = max(activations, _upscaler_activations(upscaler, config.ranks, decoder_value) * size.area)
    graphs = activations * 5 // 4 if cuda and not config.eager else 0  # their pool never gives a hole back
    return MemoryPlan(
        weights=weights,
        loading=weights + max(3 * 4 * d * max(dit.ffn_dim, 6 * d), dit.keys * ADAPTER_COLUMNS * d * (value + 4)),
        text_encoder=(umt5.vocab_size + umt5.num_layers * text_layer) * umt5.d_model * value,
        stream=sum(map(_allocated, buffers) if cuda else buffers),
        workspace=preset.chunk_frames * camera_move + activations + upscaled_frames + graphs + cuda * ODDMENT_BYTES,
        prompt_layers=prompt_layers,
        graphs=graphs,
        camera_move=camera_move,
    )


def _allocated(size: int) -> int:
    """Torch cuts tensors of 1 to 10 MiB from segments of 20, and rounds larger ones up to 2."""
    if size <= MIB:
        return size
    return 20 * MIB // (20 * MIB // size) if size < 10 * MIB else -(-size // (2 * MIB)) * 2 * MIB


def _strip_pixels(grid: Grid, config: EngineConfig) -> int:
    """The latent pixels of the widest strip that a rank's VAE works on."""
    return max(grid.vae_columns(config.ranks, config.split_vae) or [grid.columns]) * grid.rows


def _conv_weights(convs: Iterable[Conv], value: int, cuda: bool) -> int:
    def taps(conv: Conv) -> int:
        return conv.volume + WINOGRAD_POINTS * (conv.winograd and not cuda and value == 4)

    return value * sum(conv.inputs * conv.outputs * taps(conv) for conv in convs)


def _largest_activation(convs: Iterable[Conv]) -> int:
    """Values for each latent pixel."""
    return max(conv.frames * conv.scale**2 * conv.outputs for conv in convs)


def _upscaler_activations(upscaler: UpscalerFile, ranks: int, value: int) -> int:
    """Bytes for each pixel of a small frame: one frame's layers, beside the large frames that the ranks exchange."""
    large = 3 * upscaler.scale**2
    layers = max(2 * upscaler.width * value, large * (value + 4 + 1))  # then fp32, and then bytes
    return layers + len(frames_for_rank(4, ranks)) * large * (1 + 2 * ranks * (ranks > 1))


class Placement(NamedTuple):
    """How rank 0's card is used. The others hold the same, less the text encoder."""

    fits: bool  # if not, the rest is the least that the options allow
    slots: int
    most_slots: int  # that --max-streams could ask for
    text_on_card: bool
    prompt_layers_on_card: bool
    graph_sizes: int  # how many of the sizes that are warmed up get CUDA graphs
    camera_moves: int
    tensor_bytes: int  # what torch's allocator holds at the peak
    needed_bytes: int  # with the allowances

    @property
    def summary(self) -> str:
        text = "The text encoder is on the " + ("card." if self.text_on_card else "host, so a new prompt takes longer.")
        layers = " The DiT's text layers wait on the host too, and each prompt pauses all streams to copy them."
        return text + layers * (not self.prompt_layers_on_card) + " There are no CUDA graphs." * (not self.graph_sizes)


def place(spec: ModelSpec, config: EngineConfig, capability: tuple[int, int], free: int) -> Placement:
    """Everything else is reserved before slots are counted, and leaves the card only if the streams cannot fit."""
    plan, wanted = plan_memory(spec, config, config.largest, True, capability), config.max_streams or 1
    allowance = LIBRARY_BYTES + NCCL_BYTES * (config.ranks > 1)

    def fixed_bytes(text: bool, prompt_layers: bool, graphs: bool) -> int:
        left_out = (not prompt_layers) * plan.prompt_layers + (not graphs) * plan.graphs
        return plan.weights + plan.workspace - left_out + text * (plan.text_encoder + TEXT_WORK_BYTES)

    def room(text: bool, prompt_layers: bool, graphs: bool) -> int:
        left = free - allowance - fixed_bytes(text, prompt_layers, graphs)
        return max(0, left // (plan.stream + graphs * SLOT_GRAPH_BYTES))

    stays, graphs = config.text_encoder == "device", not config.eager
    leanest = stays, False, False
    choices = (config.text_encoder != "host", True, graphs), (stays, True, graphs), (stays, False, graphs)
    text, prompt_layers, graphs = next((choice for choice in choices if room(*choice) >= wanted), leanest)
    slots = config.max_streams or max(1, min(room(text, prompt_layers, graphs), MOST_DEFAULT_SLOTS))
    tensors = fixed_bytes(text, prompt_layers, graphs) + slots * plan.stream
    allowance += graphs * slots * SLOT_GRAPH_BYTES

    # Half of what is left buys speed. First comes a camera table for each stream's held keys, so that streams do not
    # evict each other's, then graphs for the photographs' sizes, and then more tables.
    spare, size_graphs = max(0, free - tensors - allowance) // 2, slots * SLOT_GRAPH_BYTES // 2
    held_keys = min(spare, (slots - 1) * plan.camera_move)
    more_sizes = graphs * min((spare - held_keys) // size_graphs, len(sizes_to_warm(spec, config.largest)) - 1)
    more_moves = spec.dit.camera and (spare - more_sizes * size_graphs) // plan.camera_move
    more_moves = max(0, min(more_moves, MOST_MOVES - spec.preset.chunk_frames))
    tensors += more_moves * plan.camera_move
    return Placement(
        fits=room(*leanest) >= wanted,
        slots=slots,
        most_slots=room(*leanest),
        text_on_card=text,
        prompt_layers_on_card=prompt_layers,
        graph_sizes=graphs + more_sizes,
        camera_moves=spec.preset.chunk_frames + more_moves,
        tensor_bytes=tensors,
        needed_bytes=tensors + allowance + more_sizes * size_graphs,
    )
