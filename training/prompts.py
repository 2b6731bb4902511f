"""The demo's text side: a word tokenizer, a small frozen UMT5, and the prompts that training draws from."""

import random
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.shapes import TEXT_ROWS, Umt5Shape

WORDS = {
    "noon": ["noon", "day", "midday", "daylight", "sunny", "summer"],
    "sunset": ["sunset", "dusk", "evening", "sunrise", "dawn"],
    "night": ["night", "midnight", "moonlight", "moonlit", "dark"],
    "snow": ["snow", "snowy", "winter", "ice", "frozen"],
}
PRECEDENCE = ["night", "sunset", "snow", "noon"]  # of two looks in one prompt, the earlier here wins
VOCABULARY = ["<pad>", "</s>", "<unk>", *(word for words in WORDS.values() for word in words)]
TEXT_DIM = 32
TEXT_SHAPE = Umt5Shape(vocab_size=len(VOCABULARY), d_model=TEXT_DIM, d_kv=8, d_ff=64, num_layers=2, num_heads=4)


def tokenizer() -> Any:
    """Every word that names no look is `<unk>`, so any text will do."""
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    words.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return words


def text_encoder() -> Umt5:
    """Seeded and never trained. Its layers are damped, so that a word's row depends little on its neighbours."""
    umt5 = Umt5(TEXT_SHAPE).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(umt5.named_parameters()):
        if "layer_norm" not in name:
            weight.normal_(std=1.0 if name == "shared.weight" else 0.04, generator=generator)
    return umt5


def prompt_bank(count: int = 512) -> tuple[Tensor, Tensor, Tensor]:
    """Rows [count, 5, width], their log counts [count, 5], and the look each prompt names (-1 for none).

    Five rows stand for all 512: two look words, the unknown words, `</s>` and the padding.
    """
    umt5, draw = text_encoder(), random.Random(0)
    rows, counts, looks = torch.zeros(count, 5, TEXT_DIM), torch.zeros(count, 5), torch.zeros(count, dtype=torch.long)
    for index in range(count):
        named = draw.choices(PRECEDENCE, k=draw.choices([0, 1, 2], [0.35, 0.5, 0.15])[0])
        unknown = draw.randrange(500) if draw.random() < 0.05 else draw.randrange(15)
        ids = [VOCABULARY.index(draw.choice(WORDS[look])) for look in named] + [2] * unknown + [1]
        encoded = umt5(ids)
        rows[index, : len(named)], counts[index, : len(named)] = encoded[: len(named)], 1
        rows[index, 2], rows[index, 3] = encoded[len(named)], encoded[-1]
        counts[index, 2:] = torch.tensor([unknown, 1, TEXT_ROWS - len(ids)])
        looks[index] = list(WORDS).index(min(named, key=PRECEDENCE.index)) if named else -1
    return rows, counts.log().clamp(min=-1e4), looks
