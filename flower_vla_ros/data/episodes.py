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
    """A part of an episode during which neither the instruction nor who drives the robot changes."""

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
    """A `Frame` from a recording, which may have a mask of the instruction's target."""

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
"""The time at which a sensor reading was received, and a function that adds it to a buffer."""


class Recording(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def channels(self) -> frozenset[str]:
        """The channels that the recording has commands for."""

    @property
    def description(self) -> str | None:
        """The robot's URDF."""

    @property
    def unmarked_s(self) -> float:
        """Time that belongs to no episode."""

    @property
    def numbers(self) -> Iterable[int]:
        """The numbers of its episodes, in order."""

    def episode(self, number: int) -> Episode: ...

    def arrivals(self, episode: Episode, mapping: ActionMap) -> Iterator[Arrival]:
        """Yields an episode's sensor readings in time order.

        Ask for the episodes in order, and always with the same mapping.
        """


def needs_pose(dimension: Dimension) -> bool:
    """Whether the motion that this dimension describes depends on the end effector's orientation."""
    return dimension.frame == "tool" or dimension.rotation == "euler_xyz_difference"
