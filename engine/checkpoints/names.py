"""From the tensor names in a file to those of our modules: Wan's for the DiT, diffusers' for the VAE, and
transformers' for UMT5. Names that are already ours pass through."""

import re
from collections.abc import Callable

from worldreel.engine.checkpoints.files import Checkpoint, StoredTensor
from worldreel.engine.checkpoints.quantised import dequantised
from worldreel.engine.checkpoints.recognise import UMT5, WAN_VAES, recognise, refuse_other, refuse_other_dit
from worldreel.engine.errors import InputError

Tensors = dict[str, StoredTensor]

WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")
DIT_ENTRIES = ("generator_ema.", "generator.")  # of a training checkpoint, best first; its critic is a DiT too

VAE_RULES = [
    (r"^conv1\.", "quant_conv."),
    (r"^conv2\.", "post_quant_conv."),
    (r"coder\.conv1\.", "coder.conv_in."),
    (r"\.head\.0\.", ".norm_out."),
    (r"\.head\.2\.", ".conv_out."),
    (r"\.middle\.0\.", ".mid_block.resnets.0."),
    (r"\.middle\.1\.", ".mid_block.attentions.0."),
    (r"\.middle\.2\.", ".mid_block.resnets.1."),
    (r"\.downsamples\.", ".down_blocks."),
    (r"\.residual\.0\.", ".norm1."),
    (r"\.residual\.2\.", ".conv1."),
    (r"\.residual\.3\.", ".norm2."),
    (r"\.residual\.6\.", ".conv2."),
    (r"\.shortcut\.", ".conv_shortcut."),
]
UMT5_RULES = [
    (r"^token_embedding\.", "shared."),
    (r"^norm\.", "encoder.final_layer_norm."),
    (r"^blocks\.", "encoder.block."),
    (r"\.norm1\.", ".layer.0.layer_norm."),
    (r"\.attn\.", ".layer.0.SelfAttention."),
    (r"\.pos_embedding\.embedding\.", ".layer.0.SelfAttention.relative_attention_bias."),
    (r"\.norm2\.", ".layer.1.layer_norm."),
    (r"\.ffn\.gate\.0\.", ".layer.1.DenseReluDense.wi_0."),
    (r"\.ffn\.fc1\.", ".layer.1.DenseReluDense.wi_1."),
    (r"\.ffn\.fc2\.", ".layer.1.DenseReluDense.wo."),
]


def substitute(rules: list[tuple[str, str]], name: str) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def vae_name(name: str) -> str:
    if match := re.match(r"(encoder|decoder)\.(down|up)samples\.(\d+)\.\2samples\.(\d+)\.", name):  # Wan 2.2's
        part, direction, stage, index = match.groups()
        rest = name[match.end() :]
        layer = f"{direction}sampler" if rest.startswith(("resample.", "time_conv.")) else f"resnets.{index}"
        name = f"{part}.{direction}_blocks.{stage}.{layer}.{rest}"
    elif match := re.match(r"decoder\.upsamples\.(\d+)\.", name):
        stage, index = divmod(int(match[1]), 4)  # one flat list: three residual blocks, then an upsampler
        layer = f"resnets.{index}" if index < 3 else "upsamplers.0"
        name = f"decoder.up_blocks.{stage}.{layer}.{name[match.end() :]}"
    return substitute(VAE_RULES, name)


def renamed(checkpoint: Checkpoint, rename: Callable[[str], str | None]) -> Tensors:
    """`rename` gives None for a tensor that belongs to something else."""
    for name, why in checkpoint.unreadable.items():
        if rename(name) is not None:
            raise InputError(f"cannot read tensor {name!r} of {checkpoint.name}: {why}")
    tensors: Tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if (ours := rename(name)) is not None and tensors.setdefault(ours, tensor) is not tensor:
            raise InputError(f"{checkpoint.name} has {ours} twice: as {tensors[ours].name} and as {name}")
    return dequantised(tensors, checkpoint)


def vae_tensors(checkpoint: Checkpoint, version: str | None = None) -> Tensors:
    """Of Wan's VAE in that version, or else in either."""
    refuse_other(checkpoint, *([WAN_VAES[version]] if version else WAN_VAES.values()))
    return renamed(checkpoint, vae_name)


def umt5_tensors(checkpoint: Checkpoint) -> Tensors:
    refuse_other(checkpoint, UMT5)
    tensors = renamed(checkpoint, lambda name: substitute(UMT5_RULES, name))
    tensors.pop("spiece_model", None)  # ComfyUI keeps a tokenizer here
    if tied := tensors.pop("encoder.embed_tokens.weight", None):  # files hold either of the two, or both
        tensors.setdefault("shared.weight", tied)
    return tensors


def dit_prefix(checkpoint: Checkpoint) -> str:
    """What stands before the DiT's own names, such as `generator_ema.model.`."""
    names = (WRAPPERS.sub("", name) for name in [*checkpoint.tensors, *checkpoint.unreadable])
    found = sorted({match[1] for name in names if (match := re.match(r"(|.*\.)blocks\.\d+\.self_attn\.", name))})
    if not found:
        what = next((f"a {model}, and " for model in recognise(checkpoint).values()), "")
        raise InputError(
            f"{checkpoint.name} holds {what}no DiT with Wan's tensor names, such as blocks.0.self_attn.q.weight"
        )
    best = [prefix for entry in DIT_ENTRIES for prefix in found if prefix.startswith(entry)]
    if len(found) > 1 and not best:
        raise InputError(f"{checkpoint.name} holds several DiTs, {found}; take one with `worldreel weights extract`")
    return (best or found)[0]


def under(prefix: str, checkpoint: Checkpoint) -> Tensors:
    def rename(name: str) -> str | None:
        name = WRAPPERS.sub("", name)
        return name.removeprefix(prefix) if name.startswith(prefix) else None

    return renamed(checkpoint, rename)


def dit_tensors(checkpoint: Checkpoint) -> Tensors:
    tensors = under(dit_prefix(checkpoint), checkpoint)
    refuse_other_dit(tensors, checkpoint.name)
    return tensors
