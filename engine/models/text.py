"""From a prompt to token ids."""

import html
from pathlib import Path

import ftfy
from tokenizers import Tokenizer

from worldreel.engine.shapes import TEXT_ROWS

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
