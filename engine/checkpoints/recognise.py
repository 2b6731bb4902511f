"""Which architecture a checkpoint holds, from its tensors' names and shapes. They cannot tell two trainings apart."""

import re

from worldreel.engine.checkpoints.files import Checkpoint, StoredTensor
from worldreel.engine.errors import InputError
from worldreel.engine.shapes import DIT_SHAPES, WAN21_LATENTS

WAN_VAES, UMT5 = {"2.1": "Wan 2.1 VAE", "2.2": "Wan 2.2 VAE"}, "UMT5 encoder"
KEY_ADAPTER = "act_control_adapter.conv.weight"  # only ABot-World has it
MARKERS = {  # two tensors that only this model has both of
    ("encoder.downsamples.5.time_conv.weight", "conv2.weight"): "Wan 2.1 VAE (original names)",
    ("encoder.down_blocks.5.time_conv.weight", "post_quant_conv.weight"): "Wan 2.1 VAE (diffusers names)",
    ("blocks.1.pos_embedding.embedding.weight", "token_embedding.weight"): f"{UMT5} (original names)",
    ("encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight", "encoder.final_layer_norm.weight"): (
        f"{UMT5} (transformers names)"
    ),
    ("encoder.downsamples.0.downsamples.0.residual.0.gamma", "conv2.weight"): "Wan 2.2 VAE (original names)",
    ("encoder.down_blocks.0.resnets.0.norm1.gamma", "post_quant_conv.weight"): "Wan 2.2 VAE (diffusers names)",
    ("encoder.down.0.block.0.norm1.weight", "decoder.conv_out.weight"): "VAE for images (original names)",
    ("encoder.down_blocks.0.resnets.0.norm1.weight", "decoder.conv_out.weight"): "VAE for images (diffusers names)",
    ("decoder.7.conv.weight", "decoder.22.weight"): "tiny decoder (TAEHV)",
    ("blocks.0.attn1.to_q.weight", "patch_embedding.weight"): "Wan DiT (diffusers names)",
}
LORA = re.compile(r"[._]lora[._](A|B|up|down)\.")
WAN_SIZES = {(shape.dim, shape.layers): name.rpartition("-")[2].upper() for name, shape in DIT_SHAPES.items()}


def recognise(checkpoint: Checkpoint) -> dict[str, str]:
    """Prefix -> the architecture found under it."""
    tensors = {tensor.name: tensor for tensor in checkpoint.tensors.values()}
    models = {}
    for name, tensor in tensors.items():
        for (first, second), model in MARKERS.items():
            if name.endswith(first) and name.removesuffix(first) + second in tensors:
                models[name.removesuffix(first)] = model
        prefix = name.removesuffix("patch_embedding.weight")
        if prefix != name and len(tensor.shape) == 5 and (model_name := wan_dit(tensors, prefix)):
            models[prefix] = model_name
    return models or ({"": "LoRA"} if any(map(LORA.search, tensors)) else {})


def wan_dit(tensors: dict[str, StoredTensor], prefix: str) -> str | None:
    blocks = sum(name.startswith(prefix) and name.endswith(".self_attn.q.weight") for name in tensors)
    width, channels = tensors[prefix + "patch_embedding.weight"].shape[:2]
    size = WAN_SIZES.get((width, blocks), f"{blocks} blocks of width {width}")
    if not blocks:
        return None
    if prefix + "patch_embedding_wancamctrl.weight" in tensors:
        return f"LingBot-World DiT, {size}"
    if prefix + KEY_ADAPTER in tensors:
        return f"ABot-World DiT, {size}"
    return f"Wan {'text-to-video ' if channels == WAN21_LATENTS.channels else ''}DiT, {size}"


def refuse_other(checkpoint: Checkpoint, *wanted: str) -> None:
    """Refuse a checkpoint that is known to be something else. What is not known at all is judged by its tensors."""
    found = list(recognise(checkpoint).values())
    if found and not any(model.startswith(wanted) for model in found):
        raise InputError(f"{checkpoint.name} holds a {found[0]}, not a {' or '.join(wanted)}")


def refuse_other_dit(tensors: dict[str, StoredTensor], name: str) -> None:
    """Relatives of our DiTs share most of their names, and would otherwise be refused for some single tensor."""
    if any(map(LORA.search, tensors)):
        raise InputError(f"{name} holds a LoRA; merge it into the model that it was trained on, and name the result")
    embedding = tensors.get("patch_embedding.weight")
    takes_image = embedding is not None and embedding.shape[1:2] > (WAN21_LATENTS.channels,)
    is_steered = any("cam" in key or key.startswith("act_control_adapter.") for key in tensors)
    if (takes_image and not is_steered) or any(key.startswith(("img_emb.", "vace_blocks.")) for key in tensors):
        raise InputError(
            f"{name} holds one of Wan's own image-to-video or editing models, which is not supported: "
            "it has no camera layers, and is not causal"
        )
