"""What is rehearsed: a card, and the options of a server on it. Every model has the published text encoder."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    gpu: str
    options: dict[str, Any]
    all_sizes: bool  # else, to save time, the largest and that of a 4:3 photograph, which takes the most memory
    upscaled: bool  # by 4, with an upscaler of realesr-animevideov3's shape


def case(
    gpu: str, ranks: int, model: str = "14b", all_sizes: bool = False, upscaled: bool = False, **options: Any
) -> Case:
    return Case(gpu, {"model": f"random:{model}", "ranks": ranks, "device": "cuda", **options}, all_sizes, upscaled)


CASES = {
    "h100x4-exact": case("h100", 4, all_sizes=True),
    "h100x4-fast": case("h100", 4, precision="fast"),
    "h100x4-fp8": case("h100", 4, precision="fast", fp8_attention=True, max_streams=1, all_sizes=True),
    "h100-exact": case("h100", 1),
    "h100-fast": case("h100", 1, precision="fast", max_streams=1),
    "h100-fp8": case("h100", 1, precision="fast", fp8_attention=True, max_streams=1),
    "a100x4-fast": case("a100", 4, precision="fast", max_streams=1, upscaled=True),
    "4090-tiny": case("4090", 1, "1.3b", precision="fast", decoder="tiny"),
    "h100-abot": case("h100", 1, "abot-5b", max_size="1280x704", max_streams=1),
    "5090-abot": case("5090", 1, "abot-5b", max_size="1280x704", precision="fast", decoder="tiny"),
    "h100x4-abot": case("h100", 4, "abot-5b", max_size="1280x704", precision="fast", max_streams=2),
    # The least memory that each model is meant to need.
    "5090x4-fast": case("5090", 4, precision="fast"),
    "l40sx2-fast": case("l40s", 2, precision="fast"),
    "4080-small": case("4080", 1, "1.3b", precision="fast", text_encoder="host"),
}
