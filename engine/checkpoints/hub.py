"""A repository on the Hugging Face hub, at one commit. Only what is asked for is downloaded, into the hub's cache."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, hf_hub_download, scan_cache_dir, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import CacheNotFound, HfHubHTTPError

from worldreel.engine.checkpoints.files import Checkpoint
from worldreel.engine.checkpoints.files.checkpoint import open_together
from worldreel.engine.checkpoints.files.remote import Patience
from worldreel.engine.checkpoints.repository import Folder
from worldreel.engine.errors import InputError

log = logging.getLogger("worldreel.models")


class HubRepository(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        info = HfApi().model_info(name, revision=revision, timeout=30)
        self.name, self.revision, self.commit = name, revision, str(info.sha)
        self.files = [sibling.rfilename for sibling in info.siblings or []]

    def matching(self, pattern: str) -> list[str]:
        return sorted(file for file in self.files if PurePosixPath("/" + file).match("/" + pattern))

    def cached(self, file: str) -> Path | None:
        found = try_to_load_from_cache(self.name, file, revision=self.commit)
        return Path(found) if isinstance(found, str) else None

    def path(self, file: str) -> Path:
        return self.cached(file) or Path("hf:", self.name, file)

    def address(self, file: str) -> str:
        return str(self.cached(file) or f"hf://{self.name}@{self.commit}/{file}")

    def fetch(self, files: Sequence[str]) -> None:
        if lacking := [file for file in files if file not in self.files]:
            raise InputError(f"{self.name} has no {lacking[0]} at commit {self.commit}")
        if missing := [file for file in files if not self.cached(file)]:
            try:
                snapshot_download(self.name, revision=self.commit, allow_patterns=list(map(glob.escape, missing)))
            except Exception as error:
                raise InputError(f"cannot download from {self.name}: {error}") from error

    def fetch_weights(self, files: Sequence[str]) -> None:
        self.fetch(self.with_shards(files))

    def keep(self) -> None:
        # The library points the cache's branch at a commit whenever a file is asked for by that branch.
        with suppress(Exception):  # the files are here, whatever has happened to the hub since
            if HubRepository(self.name, self.revision).commit == self.commit:
                hf_hub_download(self.name, next(filter(self.cached, self.files)), revision=self.revision)

    def with_shards(self, files: Sequence[str]) -> list[str]:
        shards = set()
        for index in (file for file in files if file.endswith(".json")):
            if isinstance(shard_of := self.read_json(index).get("weight_map"), dict):
                shards |= {str(PurePosixPath(index).parent / str(shard)) for shard in shard_of.values()}
        return [*files, *sorted(shards)]

    def open(self, files: Sequence[str]) -> Checkpoint:
        """Weights that are not downloaded are listed where they are, at the cost of their headers."""
        if all(map(self.cached, self.with_shards(files))):
            return super().open(files)
        return open_together([f"hf://{self.name}@{self.commit}/{file}" for file in files])


def open_hub(name: str, revision: str | None, is_whole: Callable[[Folder], object]) -> Folder:
    """Without the hub, a cached commit will do, if its download was finished."""
    patience = Patience()
    while True:
        try:
            return HubRepository(name, revision)
        except Exception as error:  # the client's network errors have no base class that is the same in all versions
            unfinished = None
            for folder in cached_commits(name, revision):
                unfinished = unfinished or folder
                with suppress(InputError):
                    if is_whole(folder):
                        log.info("%s: without the hub, the cached commit %s is used", name, folder.root.name)
                        return folder
            if isinstance(error, HfHubHTTPError) and patience.wait(error.response.headers, name):
                continue
            if unfinished:
                return unfinished  # its configs may be all that is wanted; if not, its reader says what it lacks
            raise InputError(f"{name!r} is not a folder, and could not be fetched from the hub: {error}") from error


def cached_commits(name: str, revision: str | None) -> Iterator[Folder]:
    """The commit that the cache has for the revision. Then, as another program may have moved that, the others."""
    with suppress(OSError, ValueError):
        yield Folder(Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True)))
    with suppress(CacheNotFound):
        cached = scan_cache_dir(constants.HF_HUB_CACHE).repos
        commits = [c for repo in cached if (repo.repo_type, repo.repo_id) == ("model", name) for c in repo.revisions]
        for commit in sorted(commits, key=lambda commit: -commit.last_modified):
            if commit.commit_hash.startswith(revision or ""):
                yield Folder(commit.snapshot_path)
