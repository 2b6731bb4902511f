"""Weights stored in 8 bits beside a scale, as ComfyUI and LightX2V save them, seen as the float32 they stand for."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from worldreel.engine.checkpoints.files import Checkpoint, StoredTensor
from worldreel.engine.checkpoints.files.reading import load_tensors, read_tensors
from worldreel.engine.checkpoints.files.tensors import Storage, dense_stride
from worldreel.engine.errors import InputError

FORMATS = ("float8_e4m3fn", "float8_e5m2")  # as ComfyUI names them
SCALE = re.compile(r"(.+)\.(scale_weight|weight_scale)")
UNUSED = re.compile(r"(.+\.)?(scaled_fp8|comfy_quant|scale_input|input_scale)")  # markers, and activations' scales
OTHER_SCHEMES = re.compile(r".+\.(pre_quant_scale|weight_(scale_\w+|zero_point)|qweight|absmax|SCB|_scale)")


class Scaled(Storage):
    """Made as it is read, so it lies nowhere in the file."""

    def __init__(self, weight: StoredTensor, scale: StoredTensor) -> None:
        self.weight, self.scale = weight, scale
        self.source, self.record, self.size = weight.storage.source, weight.name, 4 * weight.numel

    @property
    def offset(self) -> int:
        raise TypeError("a scaled weight can only be read by its blocks")

    def blocks(self) -> Iterator[bytes]:
        import torch

        [(_, scale)] = load_tensors({"scale": self.scale})
        scales = scale.float().view(-1, 1).expand(self.weight.shape[0], 1)
        row_bytes, held = self.weight.nbytes // len(scales), bytearray()
        for _, blocks in read_tensors({"weight": self.weight}):
            for block in blocks:
                held += block
                if rows := len(held) // row_bytes:
                    values = torch.frombuffer(held[: rows * row_bytes], dtype=getattr(torch, self.weight.dtype))
                    yield (values.view(rows, -1).float() * scales[:rows]).numpy().tobytes()
                    held, scales = held[rows * row_bytes :], scales[rows:]


def dequantised(tensors: Mapping[str, StoredTensor], checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Some of a checkpoint's tensors, with each scale folded into its weight. Any other quantisation is refused."""

    def refuse(how: str) -> InputError:
        return InputError(
            f"{checkpoint.name} is quantised in a way that is not read ({how}); "
            "use the model in BF16, or in FP8 or INT8 with a scale for each tensor or row"
        )

    try:
        for layer in declared_layers(tensors, checkpoint):
            if layer.get("convrot") or layer["format"] not in FORMATS:
                raise refuse("convrot" if layer.get("convrot") else f"format {layer['format']!r}")
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise refuse("its description of the format is malformed") from error

    plain = {name: tensor for name, tensor in tensors.items() if not UNUSED.fullmatch(name)}
    for name, tensor in tensors.items():
        if OTHER_SCHEMES.fullmatch(name):
            raise refuse(f"it has {tensor.name}")
        if (match := SCALE.fullmatch(name)) and (weight := tensors.get(f"{match[1]}.weight")):
            by_row = weight.numel and weight.shape and tensor.numel in (1, weight.shape[0])
            if not by_row or max(tensor.shape[1:], default=1) > 1 or not all(map(is_signed, (weight, tensor))):
                raise refuse(f"{weight.name} is {weight.dtype}, with {tensor.dtype} scales {list(tensor.shape)}")
            del plain[name]
            shape, storage = weight.shape, Scaled(weight, tensor)
            plain[f"{match[1]}.weight"] = StoredTensor(weight.name, "float32", shape, dense_stride(shape), 0, storage)
    return plain


def is_signed(tensor: StoredTensor) -> bool:
    """Unsigned bytes are packed pairs of 4-bit values, or bare exponents."""
    return "float" in tensor.dtype or tensor.dtype == "int8"


def declared_layers(tensors: Mapping[str, StoredTensor], checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """What ComfyUI says about each quantised layer, in the header or in a small tensor of JSON."""
    if header := checkpoint.metadata.get("_quantization_metadata"):
        for layer in json.loads(header)["layers"].values():
            yield {"format": layer} if isinstance(layer, str) else layer
    markers = {name: tensor for name, tensor in tensors.items() if name.endswith(".comfy_quant")}
    for name, blocks in read_tensors(markers):
        markers[name].storage.source.check_metadata_size(markers[name].nbytes)
        yield json.loads(b"".join(blocks))
