"""The cards that we know: dense peak rates in TFLOP/s with fp32 accumulation, from NVIDIA's figures, and memory."""

from typing import NamedTuple

from worldreel.engine.errors import InputError

NUMBER_TYPES = ("fp8", "bf16", "tf32", "fp32")
NVLINK, PCIE = 300, 20  # GB/s that a rank is assumed to send in an exchange
DRIVER_BYTES = 1_200_000_000  # what the driver and a process's context are assumed to take of an empty card


class Card(NamedTuple):
    name: str  # as CUDA reports it, after "NVIDIA "
    capability: tuple[int, int]
    memory_gib: float
    memory_gb_s: int
    link_gb_s: int
    bf16: float
    tf32: float
    fp8: float | None
    unconfirmed: tuple[str, ...] = ()  # derived rates: good enough for a projection, and never used for an MFU
    fp32: float | None = None

    @property
    def free_bytes(self) -> int:
        return int(self.memory_gib * 2**30) - DRIVER_BYTES

    @property
    def peaks(self) -> dict[str, float]:
        known = {name: getattr(self, name) for name in NUMBER_TYPES if name not in self.unconfirmed}
        return {name: float(rate) for name, rate in known.items() if rate}


DERIVED = ("tf32", "fp8")
CARDS = {
    "a100": Card("A100-SXM4-80GB", (8, 0), 80, 2039, NVLINK // 2, 312, 156, None),
    "a100-pcie": Card("A100 80GB PCIe", (8, 0), 80, 1935, PCIE, 312, 156, None),
    "a100-40gb": Card("A100-SXM4-40GB", (8, 0), 40, 1555, NVLINK // 2, 312, 156, None),
    "l40s": Card("L40S", (8, 9), 45, 864, PCIE, 362, 183, 733),  # error correction takes 3 of its 48
    "4080": Card("GeForce RTX 4080", (8, 9), 16, 717, PCIE, 97.5, 48.7, 194.9, NUMBER_TYPES),
    "4090": Card("GeForce RTX 4090", (8, 9), 24, 1008, PCIE, 165.2, 82.6, 330.3),
    "5090": Card("GeForce RTX 5090", (12, 0), 31.8, 1792, PCIE, 209.5, 104.8, 419, ("tf32",)),
    "pro6000": Card(
        "RTX PRO 6000 Blackwell Workstation Edition", (12, 0), 95.6, 1792, PCIE, 503.8, 251.9, 1007.6, ("tf32",)
    ),
    "pro6000-server": Card(
        "RTX PRO 6000 Blackwell Server Edition", (12, 0), 95.6, 1597, PCIE, 468, 234, 936, NUMBER_TYPES
    ),
    "h100": Card("H100 80GB HBM3", (9, 0), 79.6, 3350, NVLINK, 989.5, 494.5, 1979, fp32=67),
    "h100-pcie": Card("H100 PCIe", (9, 0), 79.6, 2000, PCIE, 756, 378, 1513),
    "h100-nvl": Card("H100 NVL", (9, 0), 93.6, 3900, PCIE, 835, 418, 1671, DERIVED),
    "h200": Card("H200", (9, 0), 140.4, 4800, NVLINK, 989.5, 494.5, 1979, fp32=67),
    "h200-nvl": Card("H200 NVL", (9, 0), 140.4, 4800, PCIE, 835, 418, 1671, DERIVED),
    "h20": Card("H20", (9, 0), 95.6, 4000, NVLINK, 148, 74, 296, DERIVED),
    "b200": Card("B200", (10, 0), 179, 7700, NVLINK, 2250, 1125, 4500, DERIVED),
    "gb200": Card("GB200", (10, 0), 185, 8000, NVLINK, 2500, 1250, 5000, DERIVED),
    "gb300": Card("GB300", (10, 3), 277, 8000, NVLINK, 2500, 1250, 5000, DERIVED),
}


def card_of(device_name: str) -> Card | None:
    """Names are matched whole, since the PCIe and NVL cards of a family are slower."""
    return next((card for card in CARDS.values() if device_name == f"NVIDIA {card.name}"), None)


def named_card(text: str) -> Card:
    """A short name, or what nvidia-smi prints, however it is capitalised and spaced."""

    def squeezed(name: str) -> str:
        letters = "".join(filter(str.isalnum, name.lower()))
        return letters.removeprefix("nvidia").removeprefix("geforce").removeprefix("rtx")

    for short, card in CARDS.items():
        if squeezed(text) in (squeezed(short), squeezed(card.name)):
            return card
    raise InputError(f"{text[:60]!r} is not one of {', '.join(CARDS)}", "gpu")


def device_peaks(name: str, given: float | None) -> dict[str, float]:
    """An operator's figure stands for every number type. An unknown device has none."""
    if given:
        return dict.fromkeys(NUMBER_TYPES, given)
    return card.peaks if (card := card_of(name)) else {}


def mfu(flops: int, ms: float | None, ranks: int, peak_tflops: float | None) -> float | None:
    return flops / (ms * ranks * peak_tflops * 1e9) if ms and peak_tflops else None
