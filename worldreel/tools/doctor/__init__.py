"""Checks of this machine: devices, memory, kernels and collectives."""

from typing import NamedTuple


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    advice: str = ""  # what to do if it is not ok
