"""What every kind of recording provides: episodes of commands, and the sensor readings that go with them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from flower_vla_ros.control.sensor_buffer import SensorBuffer
from flower_vla_ros.data.action_labels import Commands
from flower_vla_ros.policy import Dimension, Image
from flower_vla_ros.robots.action_map import ActionMap


@dataclass(frozen=True)
class Span:
    """A part of an episode with one instruction and one author."""

    start_ns: int
    end_ns: int
    instruction: str
    by_policy: bool = False


@dataclass(frozen=True)
class Episode:
    number: int
    spans: tuple[Span, ...]
    commands: Commands
    discarded: bool = False

    @property
    def start_ns(self) -> int:
        return self.spans[0].start_ns

    @property
    def end_ns(self) -> int:
        return self.spans[-1].end_ns


@dataclass(eq=False)
class RecordedFrame:
    """A `Frame` that may know where the instruction's target is."""

    decode: Callable[[], Image]
    stamp_ns: int
    masks: Mapping[int, Callable[[], Image]] | None = None
    """The camera's recent masks by stamp. This frame's may be recorded after it."""

    def __call__(self) -> Image:
        return self.decode()

    def mask(self) -> Image | None:
        """[height, width], non-zero on the target."""
        decode = self.masks.get(self.stamp_ns) if self.masks else None
        return decode()[..., 0] if decode else None


Arrival = tuple[int, Callable[[SensorBuffer], None]]
"""When a reading was received, and a function that adds it."""


class Recording(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def channels(self) -> frozenset[str]:
        """Those that it holds commands for."""

    @property
    def description(self) -> str | None:
        """The robot's URDF."""

    @property
    def unmarked_s(self) -> float:
        """Time that belongs to no episode."""

    @property
    def numbers(self) -> Iterable[int]:
        """Of its episodes, in order."""

    def episode(self, number: int) -> Episode: ...

    def arrivals(self, episode: Episode, mapping: ActionMap) -> Iterator[Arrival]:
        """In time order. Episodes must be asked for in their order, with one mapping."""


def needs_pose(dimension: Dimension) -> bool:
    """Whether the motion that it stands for depends on how the end effector is turned."""
    return dimension.frame == "tool" or dimension.rotation == "euler_xyz_difference"
