"""What work is assumed to cost on a card, in ms. The planner and the rehearsal share it. None of it was measured here.

The rates are those published for an H100 SXM. Another card is given the same share of its own peaks.
"""

from worldreel.engine.ledger.peaks import CARDS, Card

H100 = CARDS["h100"]
FEW_ROWS, MANY_ROWS = 1170, 4680  # a chunk's tokens on a rank of four, and on one
TFLOPS = {  # with few rows, and with many
    ("linear", "bf16"): (650, 690),
    ("linear", "fp8"): (1150, 1250),
    ("attention", "bf16"): (617, 617),
    ("attention", "fp8"): (950, 950),
    ("conv", "tf32"): (240, 240),
    ("conv", "bf16"): (450, 450),
}
MEMORY_GB_S = 2500
LAUNCH_MS = 0.0017  # the gap between two kernels of a graph
EXCHANGE_MS = 0.015
HOST_MS = 4  # a chunk's round trip through the front end

# The rates above give the best case. These give the other end of a projection's range.
SLOW_SHARE = 0.9  # of each rate, as under a power limit
SLOW_LINK_GB_S = 68  # vLLM-Omni reports 105 ms of exchanges in a chunk of the 14B on four H200s, for 7.2 GB


def slowed(card: Card) -> Card:
    """The card as the slow end of a range assumes it."""
    return card._replace(
        bf16=SLOW_SHARE * card.bf16,
        tf32=SLOW_SHARE * card.tf32,
        fp8=card.fp8 and SLOW_SHARE * card.fp8,
        memory_gb_s=round(SLOW_SHARE * card.memory_gb_s),
        link_gb_s=min(card.link_gb_s, SLOW_LINK_GB_S),
    )


def arithmetic_ms(card: Card, family: str, number_type: str, flops: float, rows: int = MANY_ROWS) -> float:
    few, many = TFLOPS["conv" if number_type == "tf32" else family, number_type]  # the rest has little in fp32
    rate = few + (many - few) * min(max((rows - FEW_ROWS) / (MANY_ROWS - FEW_ROWS), 0), 1)
    return flops / (rate * getattr(card, number_type) / getattr(H100, number_type) * 1e9)


def passes_ms(card: Card, moved_bytes: float) -> float:
    return moved_bytes / (MEMORY_GB_S * card.memory_gb_s / H100.memory_gb_s * 1e6)


def exchanges_ms(card: Card, sent_bytes: float, count: int = 1) -> float:
    return sent_bytes / (card.link_gb_s * 1e6) + count * EXCHANGE_MS
