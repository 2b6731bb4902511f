"""From what the user typed to a repository and a place in it. Every command that takes a model begins here."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.errors import InputError

DEMO = Path(__file__).parents[1] / "demo"
SHORT_NAMES = {
    "lingbot-14b": "robbyant/lingbot-world-v2-14b-causal-fast-diffusers",
    "lingbot-1.3b": "robbyant/lingbot-world-v2-1.3b-causal-fast",
    "abot-5b": "acvlab/ABot-World-0-5B-LF",
}
HUB_ID = r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?"
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".gguf", ".json")
PART_FOLDER = re.compile(r"transformers?|transformer_causal|(low|high)_noise_model|vae|text_encoder")
PART_FILE = re.compile(r"config\.json|model_index\.json|(diffusion_)?(pytorch_)?model([-.].*)?\.(safetensors|json|bin)")


@dataclass(frozen=True)
class Place:
    repository: Folder
    inside: str  # empty for the whole repository; else a file, or a folder with its final slash
    aliases: tuple[PurePath, ...]  # as it was typed, and wherever links lead

    @property
    def folder(self) -> str:
        return self.inside[: self.inside.rfind("/") + 1]

    @property
    def file(self) -> str | None:
        """The weights' file, if one was named. A config stands for its folder."""
        name = self.inside.removeprefix(self.folder)
        return None if name in ("", "config.json", "model_index.json", "worldreel.json") else self.inside

    @property
    def name(self) -> str:
        """What the model is called, with nothing of where it is kept."""
        return [*own_names(self.aliases[0])][-1]


def own_names(path: PurePath) -> Iterator[str]:
    """A path's names from the last, up to the first that is the model's and not that of a part of any model."""
    for part in (path, *path.parents):
        if part.name.startswith("models--"):  # the hub's cache
            yield part.name.removeprefix("models--").replace("--", "/")
            return
        yield part.name
        in_cache = {part.name, part.parent.name} & {"snapshots", "blobs"} and "models--" in str(part)
        if not (in_cache or PART_FOLDER.fullmatch(part.name) or PART_FILE.fullmatch(part.name)):
            return


def locate(name: str, is_whole: Callable[[Place], object]) -> Place:
    """`is_whole` chooses among a hub model's cached commits: it denies, or raises, if one lacks what is needed."""
    if name == "demo":
        return Place(Folder(DEMO), "", (PurePath("demo"),))
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and os.path.lexists(path):
        return on_disk(path)
    short, at, revision = name.partition("@")
    name = SHORT_NAMES.get(short.lower(), short) + at + revision
    match = re.fullmatch(rf"hf://{HUB_ID}(/(?P<inside>.*))?", name) or re.fullmatch(f"{HUB_ID}(?P<inside>)", name)
    if not match or match["id"].endswith(WEIGHTS_SUFFIXES):
        raise InputError(
            f"{name!r} is neither a folder nor a hub id (owner/name), nor a checkpoint or demo, "
            f"nor one of {', '.join(SHORT_NAMES)}"
        )
    from worldreel.engine.checkpoints.hub import open_hub

    inside = (match["inside"] or "").strip("/")
    inside += "/" if inside and not inside.endswith(WEIGHTS_SUFFIXES) else ""
    aliases = (PurePath("models--" + match["id"].replace("/", "--"), inside),)
    repository = open_hub(match["id"], match["revision"], lambda folder: is_whole(Place(folder, inside, aliases)))
    return Place(repository, inside, aliases)


def on_disk(path: Path) -> Place:
    """A part's folder, or the usual file in one, is a place in the model around it, whose other files then count."""
    if path.name.startswith("models--") and (snapshots := sorted(path.glob("snapshots/*"))):
        raise InputError(f"{path} is the hub's cache of a model; name its hub id, or a commit such as {snapshots[0]}")
    root, inside = (path, "") if path.is_dir() else (path.parent, path.name)
    if PART_FOLDER.fullmatch(root.name) and (not inside or PART_FILE.fullmatch(inside)):
        root, inside = root.parent, f"{root.name}/{inside}"
    return Place(Folder(root), inside, (path, Path(os.path.realpath(path))))
