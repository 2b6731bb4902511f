"""From a user's words to token ids. This happens at intake, so that no prompt takes time from the ranks."""

import functools
import html
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.errors import InputError
from worldreel.engine.shapes import TEXT_ROWS

if TYPE_CHECKING:
    from tokenizers import Tokenizer

MAX_PROMPT_CHARACTERS = 16_000
END_OF_TEXT = 1
UNKNOWN_WORD = "<unk>"


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: tuple[int, ...]  # at most 512, the last of them `</s>`, with no padding
    warnings: tuple[str, ...] = ()


def check_prompt(text: str, field: str = "prompt") -> str:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"has {len(text)} characters, and the limit is {MAX_PROMPT_CHARACTERS}", field)
    if not text.strip():
        raise InputError("is empty", field)
    if re.search("[\ud800-\udfff]", text):
        raise InputError("is not valid Unicode text", field)
    return text


def read_prompt(spec: ModelSpec, text: str, field: str = "prompt") -> Prompt:
    """An odd prompt can take a second to clean: call this off the event loop."""
    (encoded,) = _tokenizer(spec.tokenizer).encode_batch([clean(check_prompt(text, field))], add_special_tokens=False)
    ids, room = encoded.ids, TEXT_ROWS - 1
    warnings = []
    if len(ids) > room:
        warnings.append(f"the prompt has {len(ids)} tokens and was cut: the model reads only the first {room}")
    # The model's own prompt may name nothing on purpose, so that the first image decides the look.
    if spec.prompt_words and text != spec.default_prompt and set(encoded.tokens[:room]) <= {UNKNOWN_WORD}:
        warnings.append(
            f"{spec.name} knows no word of this prompt, so try one of these: {', '.join(spec.prompt_words)}. "
            "Drawing what you describe needs a full-size model and a GPU, such as lingbot-1.3b on a 16 GB card"
        )
    return Prompt(text, (*ids[:room], END_OF_TEXT), tuple(warnings))


def clean(text: str) -> str:
    import ftfy  # ranks and clients use this module too, and never clean

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


@functools.lru_cache(4)
def _tokenizer(file: Path) -> "Tokenizer":
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
