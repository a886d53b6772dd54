"""Finds a checkpoint's files: on disk, bundled, or on the Hugging Face hub. Imports no torch."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from flower_vla_ros.errors import FlowerError

DEMO = Path(__file__).parents[1] / "demo"
DESCRIPTIONS = (
    "flower.json",
    "config.json",
    "config.yaml",
    ".hydra/config.yaml",
    "tokenizer.json",
    "adapter_config.json",
)
"""The small files that tell what a repository holds."""
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin")


def download(repo: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    """The cached folder of a repository, with its files that match. Shows progress; works offline once cached."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # Its errors come from whichever HTTP library this release of the hub uses.
        reason = " ".join(str(error).split())
        raise FlowerError(
            f"{repo} is no file or folder here, and downloading it from the Hugging Face hub failed: {reason:.300} "
            "Check the name and the network, or copy its files to a folder and pass that."
        ) from None


@dataclass(frozen=True)
class Source:
    path: Path
    """A folder or one file of weights."""
    repo: str | None = None
    """The hub id, if it comes from the hub.

    Then `path` holds only the small descriptive files until more are fetched.
    """

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path.is_file() else self.path

    def fetch(self, *patterns: str) -> list[Path]:
        """The folder's files that match, downloaded if need be."""
        if self.repo:
            # A snapshot is named after its commit, so all files come from the same one.
            download(self.repo, patterns, self.path.name)
        return sorted({path for pattern in patterns for path in self.folder.glob(pattern) if path.is_file()})


def locate(checkpoint: str | os.PathLike[str]) -> Source:
    name = os.fspath(checkpoint)
    if not name:
        raise FlowerError("checkpoint is empty. Pass a folder, a file, a hub id such as owner/name, or demo.")
    if "://" in name:
        raise FlowerError(
            f"The checkpoint is the address {name.partition('://')[0]}://..., which has no files to load. Write a hub "
            "model as owner/name. A server, where one can be used, is ws://host:port or wss://host:port."
        )
    path = DEMO if checkpoint == "demo" else Path(name).expanduser().absolute()
    if path.exists():
        return Source(path)
    # A mistyped path must not be sent to the hub, where anyone could own that name.
    hub = _HUB_ID.fullmatch(checkpoint) if isinstance(checkpoint, str) else None
    if hub is None or path.parent.exists() or path.suffix in _WEIGHT_SUFFIXES:
        raise FlowerError(
            f"The checkpoint {path} does not exist. Pass a folder, a file, a hub id such as owner/name, or demo."
        )
    return Source(download(hub["repo"], DESCRIPTIONS, hub["revision"]), hub["repo"])
