"""A model's files in a folder. `hub.py` has the same for a repository that is downloaded as it is needed."""

import glob
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from worldreel.engine.checkpoints.files import Checkpoint
from worldreel.engine.checkpoints.files.checkpoint import open_together
from worldreel.engine.checkpoints.files.kinds import refuse_impostor
from worldreel.engine.checkpoints.files.sources import LocalFile
from worldreel.engine.errors import InputError


class Folder:
    """Files are named by POSIX paths from the top of the repository."""

    def __init__(self, root: Path) -> None:
        self.root, self.name = root, str(root)

    def matching(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, root_dir=self.root))

    def path(self, file: str) -> Path:
        """Where a file is, once it has been fetched."""
        return self.root / file

    def address(self, file: str) -> str:
        """How an option would name a file, which need not have been fetched."""
        return str(self.path(file))

    def fetch(self, files: Sequence[str]) -> None:
        """Make these files exist on this machine."""

    def fetch_weights(self, files: Sequence[str]) -> None:
        """Like `fetch`, with the shards of any index."""

    def keep(self) -> None:
        """All that is needed has been fetched, so this is the version to use when there is no network."""

    def has(self, file: str) -> bool:
        return bool(self.matching(glob.escape(file)))

    def read_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not self.has(file):
            return {}
        self.fetch([file])
        source = LocalFile(self.path(file))
        try:
            refuse_impostor(source)
            value = json.loads(source.read(0, source.size))
        except (OSError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"cannot read {source.name}: {error}") from error
        if not isinstance(value, dict):
            raise InputError(f"{source.name} is not a JSON object")
        return value

    def weights_in(self, folder: str) -> list[str]:
        """A folder's shard index, or else its weights' files. `folder` is empty or ends in a slash.

        The file with the usual name comes before variants such as `model.fp16.safetensors` that lie beside it.
        """
        for pattern in ("*model.safetensors.index.json", "*.safetensors.index*.json"):
            if indexes := self.matching(glob.escape(folder) + pattern):
                return indexes[:1]
        patterns = ("diffusion_pytorch_model.safetensors", "model.safetensors", "*.safetensors", "*model.bin")
        return next(filter(None, (self.matching(glob.escape(folder) + pattern) for pattern in patterns)), [])

    def open(self, files: Sequence[str]) -> Checkpoint:
        return open_together([self.path(file) for file in files])
