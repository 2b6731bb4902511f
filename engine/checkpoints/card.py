"""`worldreel.json`: what a model's maker says about it that its weights and configs cannot. Every key is optional."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.errors import InputError, first_problem

FILE = "worldreel.json"

Lens = tuple[PositiveFloat, PositiveFloat, float, float]


class Card(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1] = 1
    size: str | tuple[int, int] | None = None
    prompt: str | None = None
    prompt_words: tuple[str, ...] = ()
    description: str | None = None
    play_chunk_frames: int | None = Field(None, ge=1, le=32)
    lens: Lens | None = None
    picture_lens: Lens | None = None
    repaints: bool = False
    reference_size: int | None = Field(default=None, ge=32, le=1024, multiple_of=32)
    events: tuple[str, ...] = Field((), max_length=9)


def read_card(repository: Folder) -> Card:
    try:
        card = Card.model_validate(repository.read_json(FILE))
    except ValidationError as error:
        raise InputError(f"{FILE} of {repository.name}: {first_problem(error)}") from None
    if (card.lens or card.picture_lens) and not card.size:
        raise InputError(f"{FILE} of {repository.name}: a lens is in pixels, so it needs a size")
    return card
