"""From a prompt to UMT5 rows."""

import html
from pathlib import Path

import ftfy
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from engine.shapes import TEXT_ROWS

END_OF_TEXT = 1


def clean(prompt: str) -> str:
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(prompt))).split())


class PromptTokenizer:
    def __init__(self, file: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(file))
        self._tokenizer.no_padding()

    def __call__(self, prompt: str) -> list[int]:
        """At most 512 ids, the last of them `</s>`, with no padding."""
        ids = self._tokenizer.encode(clean(prompt), add_special_tokens=False).ids
        return [*ids[: TEXT_ROWS - 1], END_OF_TEXT]


def encode_text(umt5: nn.Module, ids: list[int]) -> Tensor:
    """[len(ids), width]. The model masks its padding and then zeroes those rows, so they need not be run at all."""
    device = next(umt5.parameters()).device
    return umt5(input_ids=torch.tensor([ids]).to(device, non_blocking=True)).last_hidden_state[0]
