"""A model's files, in a folder or on the hub. Of a hub repository, only what is asked for is downloaded."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from worldreel.engine.checkpoints.files import Checkpoint
from worldreel.engine.checkpoints.files.checkpoint import open_together
from worldreel.engine.errors import InputError


class Folder:
    """Files are named by POSIX paths from the top of the repository."""

    def __init__(self, root: Path) -> None:
        self.root, self.name = root, str(root)

    def matching(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self.root))

    def fetch(self, files: Sequence[str]) -> None:
        """Make these files exist under `root`."""

    def has(self, file: str) -> bool:
        return bool(self.matching(glob.escape(file)))

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not self.has(file):
            return {}
        self.fetch([file])
        try:
            value = json.loads((self.root / file).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.root / file}: {error}") from error
        if not isinstance(value, dict):
            raise InputError(f"{self.root / file} is not a JSON object")
        return value

    def weights_in(self, folder: str) -> list[str]:
        """A folder's shard index, or else its safetensors files. `folder` is empty or ends in a slash."""
        return self.matching(folder + "*.safetensors.index.json")[:1] or self.matching(folder + "*.safetensors")

    def open(self, files: Sequence[str]) -> Checkpoint:
        return open_together([self.root / file for file in files])

    def fetch_weights(self, files: Sequence[str]) -> None:
        """Like `fetch`, with the shards of any index."""


class HubRepository(Folder):
    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi, constants

        info = HfApi().model_info(name, timeout=30)
        self.name, self.files = name, [sibling.rfilename for sibling in info.siblings or []]
        self.root = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"), "snapshots", str(info.sha))

    def matching(self, pattern: str) -> list[str]:
        return sorted(file for file in self.files if PurePosixPath("/" + file).match("/" + pattern))

    def fetch(self, files: Sequence[str]) -> None:
        from huggingface_hub import snapshot_download

        if missing := [glob.escape(file) for file in files if not (self.root / file).exists()]:
            try:
                self.root = Path(snapshot_download(self.name, allow_patterns=missing))
            except Exception as error:
                raise InputError(f"cannot download from {self.name}: {error}") from error

    def with_shards(self, files: Sequence[str]) -> list[str]:
        shards = set()
        for index in (file for file in files if file.endswith(".json")):
            if isinstance(shard_of := self.read_json(index).get("weight_map"), dict):
                shards |= {str(PurePosixPath(index).parent / str(shard)) for shard in shard_of.values()}
        return [*files, *sorted(shards)]

    def open(self, files: Sequence[str]) -> Checkpoint:
        """Weights that are not downloaded are listed where they are, at the cost of their headers."""
        if all((self.root / file).exists() for file in self.with_shards(files)):
            return super().open(files)
        return open_together([f"hf://{self.name}/{file}" for file in files])

    def fetch_weights(self, files: Sequence[str]) -> None:
        self.fetch(self.with_shards(files))


def open_repository(name: str) -> Folder:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return Folder(folder.absolute())
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or folder.suffix in (".safetensors", ".pt", ".pth"):
        raise InputError(f"{name!r} is not a folder, a checkpoint, a hub id (owner/name), demo or random:*")
    from huggingface_hub import snapshot_download

    try:
        return HubRepository(name)
    except Exception as error:  # the hub client's network errors have no base class that is the same in all versions
        try:  # offline, what was downloaded before will do
            return Folder(Path(snapshot_download(name, allow_patterns=[], local_files_only=True)))
        except (OSError, ValueError):
            raise InputError(f"{name!r} is not a folder, and could not be fetched from the hub: {error}") from error
