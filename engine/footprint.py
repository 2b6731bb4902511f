"""How much memory a value takes."""

import sys
from collections.abc import Iterable
from dataclasses import is_dataclass
from itertools import chain

import numpy as np
from pydantic import BaseModel


def footprint(value: object) -> int:
    """In bytes, with all that is in it. A parsed message can take twenty times its length."""
    inner: Iterable[object] = ()
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, dict):
        inner = chain(value, value.values())
    elif isinstance(value, list | tuple):
        inner = value
    elif is_dataclass(value) or isinstance(value, BaseModel):
        inner = vars(value), getattr(value, "model_extra", None)
    return sys.getsizeof(value) + sum(map(footprint, inner))
