"""Finds and opens recordings of either kind."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from flower_vla_ros.data.episodes import Recording
from flower_vla_ros.data.lerobot import INFO, LeRobotDataSet
from flower_vla_ros.data.rosbag import open_bag
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.profile import Profile

_BAG_FILES = (".mcap", ".db3")


def find_recordings(paths: Iterable[Path]) -> list[Path]:
    """Each path is a bag, a bag's file, a LeRobot data set, or a folder with any of them below it. None comes twice."""
    found: dict[Path, Path] = {}
    for path in paths:
        below = list(_recordings_below(path.expanduser(), set()))
        if not below:
            raise FlowerError(
                f"{path} {'holds no recording' if path.expanduser().exists() else 'does not exist'}. Pass a bag (its "
                f"folder, .mcap or .db3), a LeRobot data set (the folder with {INFO}), or a folder of those."
            )
        found |= {recording.resolve(): recording for recording in below}
    return [recording for place, recording in found.items() if place.parent not in found]


def _recordings_below(path: Path, seen: set[Path]) -> Iterator[Path]:
    if (path / "metadata.yaml").is_file() or (path / INFO).is_file() or (path.suffix in _BAG_FILES and path.is_file()):
        yield path
    elif path.is_dir() and path.resolve() not in seen:
        seen.add(path.resolve())
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _recordings_below(child, seen)


def open_recording(path: Path, profile: Profile, namespace: str | None = None) -> AbstractContextManager[Recording]:
    return nullcontext(LeRobotDataSet(path, profile)) if (path / INFO).is_file() else open_bag(path, profile, namespace)


def recorded_space(path: Path, profile: Profile, namespace: str | None) -> str:
    """The action space that the recording has the largest share of the commands for; of equals, the profile's first."""
    if len(profile.actions) == 1:
        return next(iter(profile.actions))
    with open_recording(path, profile, namespace) as recording:
        wanted = {space: set(filter(None, channels)) for space, channels in profile.actions.items()}
        return max(wanted, key=lambda space: len(wanted[space] & recording.channels) / max(len(wanted[space]), 1))
