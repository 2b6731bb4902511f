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
EXCHANGE_MS = 0.015
HOST_MS = 4  # a chunk's round trip through the front end


def arithmetic_ms(card: Card, family: str, number_type: str, flops: float, rows: int = MANY_ROWS) -> float:
    few, many = TFLOPS["conv" if number_type == "tf32" else family, number_type]  # the rest has little in fp32
    rate = few + (many - few) * min(max((rows - FEW_ROWS) / (MANY_ROWS - FEW_ROWS), 0), 1)
    return flops / (rate * getattr(card, number_type) / getattr(H100, number_type) * 1e9)


def passes_ms(card: Card, moved_bytes: float) -> float:
    return moved_bytes / (MEMORY_GB_S * card.memory_gb_s / H100.memory_gb_s * 1e6)


def exchanges_ms(card: Card, sent_bytes: float, count: int = 1) -> float:
    return sent_bytes / (card.link_gb_s * 1e6) + count * EXCHANGE_MS
