"""Where each layout keeps the parts of a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from worldreel.engine.checkpoints.files import Checkpoint
from worldreel.engine.checkpoints.published import PUBLISHED
from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.errors import InputError

ORIGINAL_VAE = "Wan2.1_VAE.pth"
ORIGINAL_UMT5 = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZERS = ("tokenizer/tokenizer.json", "google/umt5-xxl/tokenizer.json")
DIT_FOLDERS = ("transformer/", "transformers/", "")  # diffusers', the original 14B's, and everyone else's


@dataclass(frozen=True)
class Part:
    label: str
    repository: Folder
    files: list[str]
    config: dict[str, Any]

    def require(self) -> None:
        if not self.files:
            raise InputError(f"{self.repository.name} has no weights for the {self.label}")

    def open(self) -> Checkpoint:
        self.require()
        return self.repository.open(self.files)

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self.repository.root / file for file in self.files)


class Base(NamedTuple):
    """The parts that all these models share with Wan 2.1."""

    vae: Part
    umt5: Part
    tokenizer: str


def find_dit(repository: Folder, file: str | None = None) -> Part:
    """`file` is the checkpoint, if the user named one."""
    if file is not None:
        return Part("DiT", repository, [file], repository.read_json("config.json"))
    for model in PUBLISHED:
        if model.file and repository.has(model.file):
            return Part("DiT", repository, [model.file], {})
    for folder in DIT_FOLDERS:
        files = repository.weights_in(folder)
        if files or (folder and repository.has(folder + "config.json")):
            return Part("DiT", repository, files, repository.read_json(folder + "config.json"))
    pickled = [file for suffix in ("pt", "pth", "ckpt") for file in repository.matching(f"*.{suffix}")]
    files = [file for file in pickled if file not in (ORIGINAL_VAE, ORIGINAL_UMT5)]
    if len(files) != 1:
        found = f"name one of {', '.join(files)}" if files else "looked in transformer/, transformers/ and at the top"
        raise InputError(f"cannot find the DiT of {repository.name}: {found}")
    return Part("DiT", repository, files, repository.read_json("config.json"))


def dit_config_of(repository: Folder) -> dict[str, Any]:
    return next(filter(None, (repository.read_json(folder + "config.json") for folder in DIT_FOLDERS)), {})


def find_base(repository: Folder) -> Base | None:
    """None if the repository has none of the three parts."""

    def part(label: str, folder: str, original: str) -> Part:
        files, config = repository.weights_in(folder), repository.read_json(folder + "config.json")
        return Part(label, repository, files or [original] * repository.has(original), config)

    vae, umt5 = part("VAE", "vae/", ORIGINAL_VAE), part("text encoder", "text_encoder/", ORIGINAL_UMT5)
    tokenizers = [file for file in TOKENIZERS if repository.has(file)]
    present = {
        f"VAE (vae/ or {ORIGINAL_VAE})": vae.files or vae.config,
        f"text encoder (text_encoder/ or {ORIGINAL_UMT5})": umt5.files or umt5.config,
        f"tokenizer ({' or '.join(TOKENIZERS)})": tokenizers,
    }
    if not any(present.values()):
        return None
    if missing := [label for label, found in present.items() if not found]:
        raise InputError(f"{repository.name} has no {' and no '.join(missing)}")
    return Base(vae, umt5, tokenizers[0])
