"""Where each layout keeps the parts of a model."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from worldreel.engine.checkpoints.files import Checkpoint
from worldreel.engine.checkpoints.locate import Place
from worldreel.engine.checkpoints.published import PUBLISHED
from worldreel.engine.checkpoints.recognise import KEY_ADAPTER
from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.checkpoints.tiny_decoder import PUBLISHED_LATENTS
from worldreel.engine.errors import InputError

ORIGINAL_VAES = {"2.1": "Wan2.1_VAE.pth", "2.2": "Wan2.2_VAE.pth"}
ORIGINAL_UMT5 = "models_t5_umt5-xxl-enc-bf16.pth"
TOKENIZERS = ("tokenizer/tokenizer.json", "google/umt5-xxl/tokenizer.json")
DIT_FOLDERS = ("transformer/", "transformers/", "")  # diffusers', the original 14B's, and everyone else's
UNDISTILLED_FOLDERS = ("low_noise_model/", "transformer_causal/")  # found only to be refused by name
SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")


@dataclass(frozen=True)
class Part:
    label: str
    repository: Folder
    files: list[str]
    config: dict[str, Any]

    def require(self) -> None:
        if not self.files:
            raise InputError(f"{self.repository.name} has no weights for the {self.label}")
        if (shard := SHARD.fullmatch(self.files[0])) and len(self.files) < int(shard[2]):
            raise InputError(
                f"{self.repository.name} has only {len(self.files)} of the {self.label}'s {int(shard[2])} shards; "
                "finish the download"
            )

    def open(self) -> Checkpoint:
        self.require()
        return self.repository.open(self.files)

    def fetch(self) -> Checkpoint:
        """Download it if need be, and open it: a damaged file is better found here than by every rank."""
        self.repository.fetch_weights(self.files)
        return self.open()

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(self.repository.path(file) for file in self.files)


class Base(NamedTuple):
    """The parts that all these models share with Wan."""

    vae: Part
    umt5: Part
    tokenizer: str


def named_part(label: str, place: Place) -> Part:
    """The part whose folder or file the user named. One shard stands for them all."""
    repository, file = place.repository, place.file
    files = repository.weights_in(place.folder) if file is None else [file]
    if shard := SHARD.fullmatch(file or ""):
        stem = glob.escape(shard[1])
        files = repository.matching(f"{stem}.safetensors.index.json") or repository.matching(
            f"{stem}-*-of-{shard[2]}.*"
        )
    return Part(label, repository, files, repository.read_json(place.folder + "config.json"))


def find_dit(place: Place) -> Part:
    repository = place.repository
    if place.file:
        return named_part("DiT", place)
    for model in PUBLISHED:
        if model.file and repository.has(place.folder + model.file):
            return Part("DiT", repository, [place.folder + model.file], {})
    folders = (place.folder,) if place.folder else DIT_FOLDERS + UNDISTILLED_FOLDERS
    for folder in folders:
        files = repository.weights_in(folder) or pickles_in(repository, folder)
        if files or (folder and repository.has(folder + "config.json")):
            return Part("DiT", repository, files, repository.read_json(folder + "config.json"))
    looked = place.folder or "transformer/, transformers/ and at the top"
    raise InputError(f"cannot find the DiT of {repository.name}: looked in {looked}")


def is_whole_model(repository: Folder) -> bool:
    """A DiT at the top of a folder usually stands for itself, but ABot-World keeps its DiT there beside its VAE."""
    if any(repository.weights_in(folder) for folder in DIT_FOLDERS if folder):
        return True
    if not (files := repository.weights_in("")) or not repository.has(ORIGINAL_VAES["2.2"]):
        return False
    return any(name.endswith(KEY_ADAPTER) for name in repository.open(files).tensors)


def pickles_in(repository: Folder, folder: str) -> list[str]:
    """The one checkpoint in a folder without safetensors, if there is any."""
    patterns = (f"{glob.escape(folder)}*.{suffix}" for suffix in ("pt", "pth", "ckpt", "gguf"))
    others = (*ORIGINAL_VAES.values(), ORIGINAL_UMT5, *(f"{name}.pth" for name in PUBLISHED_LATENTS))
    files = [file for pattern in patterns for file in repository.matching(pattern) if file not in others]
    if len(files) > 1:
        raise InputError(f"cannot find the DiT of {repository.name}: name one of {', '.join(files)}")
    return files


def dit_config_of(repository: Folder) -> dict[str, Any]:
    return next(filter(None, (repository.read_json(folder + "config.json") for folder in DIT_FOLDERS)), {})


def shared_parts(repository: Folder, vae_version: str = "2.1") -> tuple[Part, Part]:
    """The VAE and the text encoder, each without files or config if it is not there. The version chooses between two
    VAEs in one folder."""

    def part(label: str, folder: str, *originals: str) -> Part:
        files, config = repository.weights_in(folder), repository.read_json(folder + "config.json")
        return Part(label, repository, files or list(filter(repository.has, originals))[:1], config)

    vae = part("VAE", "vae/", ORIGINAL_VAES[vae_version], *ORIGINAL_VAES.values())
    return vae, part("text encoder", "text_encoder/", ORIGINAL_UMT5)


def find_vae(place: Place) -> Part:
    """A VAE that was named by itself, or else the VAE of the model that was named."""
    if not (place.folder or place.file):
        own, _ = shared_parts(place.repository)
        if own.files or own.config:
            return own
    return named_part("VAE", place)


def find_base(repository: Folder, vae_version: str = "2.1") -> Base | None:
    """None if the repository has none of the three parts."""
    vae, umt5 = shared_parts(repository, vae_version)
    tokenizers = [file for file in TOKENIZERS if repository.has(file)]
    present = {
        f"VAE (vae/ or {ORIGINAL_VAES[vae_version]})": vae.files or vae.config,
        f"text encoder (text_encoder/ or {ORIGINAL_UMT5})": umt5.files or umt5.config,
        f"tokenizer ({' or '.join(TOKENIZERS)})": tokenizers,
    }
    if not any(present.values()):
        return None
    if missing := [label for label, found in present.items() if not found]:
        raise InputError(f"{repository.name} has no {' and no '.join(missing)}")
    return Base(vae, umt5, tokenizers[0])
