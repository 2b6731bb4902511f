"""Dense peak rates in TFLOP/s for one device, from NVIDIA's data sheets. An unknown device has none."""

HOPPER_SXM = {"fp8": 1979.0, "bf16": 989.5, "tf32": 494.5, "fp32": 67.0}
# Exact names: the PCIe and NVL cards of the same families are slower.
KNOWN = {"NVIDIA H100 80GB HBM3": HOPPER_SXM, "NVIDIA H200": HOPPER_SXM}


def device_peaks(name: str, given: float | None) -> dict[str, float]:
    """An operator's figure stands for every number type."""
    return dict.fromkeys(HOPPER_SXM, given) if given else KNOWN.get(name, {})


def mfu(flops: int, ms: float | None, ranks: int, peak_tflops: float | None) -> float | None:
    return flops / (ms * ranks * peak_tflops * 1e9) if ms and peak_tflops else None
