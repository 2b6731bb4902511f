"""What a file is, from its first bytes, when it is not what a model should have there."""

from worldreel.engine.checkpoints.files.sources import Source
from worldreel.engine.errors import InputError

HEAD = 32
IMPOSTORS = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the file itself; run `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "a web page (<!DOCTYPE html>) saved in its place; download it again",
    (b"gguf",): "a GGUF file, whose quantisation is not read; use the model's safetensors in BF16 or FP8",
    (b"\x1f\x8b\x08", b"7z\xbc\xaf", b"rar!", b"\x28\xb5\x2f\xfd"): "a compressed archive; unpack it",
    (bytes(HEAD),): "blank at its start, as an unfinished download is; download it again",
}


def read_head(source: Source) -> bytes:
    return source.read(0, min(source.size, HEAD))


def refuse_impostor(source: Source) -> None:
    head = read_head(source).lstrip().lower()
    for signatures, what in IMPOSTORS.items():
        if head.startswith(signatures):
            raise InputError(f"{source.name} is {what}")
