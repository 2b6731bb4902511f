"""What a file is, from its first bytes, when it is not what its name promised."""

from worldreel.engine.checkpoints.files.sources import Source
from worldreel.engine.errors import InputError

HEAD = 32
IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself; run `git lfs pull`",
    (b"<!doctype", b"<html"): "a web page (<!DOCTYPE html>) saved in its place; download it again",
    (b"gguf",): "a GGUF file, whose quantisation is not read; use the model's safetensors in BF16 or FP8",
    (b"\x1f\x8b\x08", b"7z\xbc\xaf", b"rar!", b"\x28\xb5\x2f\xfd"): "a compressed archive; unpack it",
    (bytes(HEAD),): "blank at its start, as an unfinished download is; download it again",
}


def read_head(source: Source) -> bytes:
    return source.read(0, min(source.size, HEAD))


def impostor(head: bytes) -> str | None:
    return next((what for starts, what in IMPOSTORS.items() if head.lstrip().lower().startswith(starts)), None)


def refuse_impostor(source: Source) -> None:
    if what := impostor(read_head(source)):
        raise InputError(f"{source.name} is {what}")
