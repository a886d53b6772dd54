"""Combines what each publisher of an emergency stop's topic has said into one state."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from flower_vla_ros.robots.schema import Safety

PRESSED = "The emergency stop is pressed. Release it."

_DUPLICATE_NS = 20_000_000
"""A latched publisher's message arrives twice, once for each durability that is subscribed to."""
_SLOWEST_REPEAT_NS = 2_500_000_000
_REPEATS, _REPEATED_FOR_NS = 3, 500_000_000
"""A publisher repeats once it has said the same this often again, for this long. A short burst does not count."""
_MISSED_PERIODS = 2.5
_LATE_JOINER_NS = 2_000_000_000


@dataclass
class _Publisher:
    pressed: bool | None
    latched: bool
    first_ns: int
    last_ns: int
    same_since_ns: int
    repeats: int = 0
    period_ns: float | None = None
    """Known once it has been seen to repeat."""
    listed: bool = False
    lost_ns: int | None = None
    is_replacement: bool = False

    def hear(self, pressed: bool | None, now_ns: int) -> None:
        if pressed != self.pressed or now_ns - self.last_ns > _SLOWEST_REPEAT_NS:
            self.same_since_ns, self.repeats = now_ns, 0
        elif now_ns - self.last_ns < _DUPLICATE_NS:
            return
        else:
            self.repeats += 1
        self.pressed, self.last_ns = pressed, now_ns
        if self.repeats >= _REPEATS and now_ns - self.same_since_ns >= _REPEATED_FOR_NS:
            self.period_ns = (now_ns - self.same_since_ns) / self.repeats

    def replaces(self, lost: "_Publisher") -> bool:
        """Whether this is the lost one's driver started again, and not another button that was there all along."""
        if self.is_replacement or self.lost_ns is not None or lost.lost_ns is None or self.first_ns <= lost.last_ns:
            return False
        # A killed driver stays in the graph for a while, so its successor may be heard before it is missed.
        return self.first_ns >= min(lost.lost_ns, lost.first_ns + _LATE_JOINER_NS)


class EmergencyStop:
    """It is pressed while any publisher says so, and while one that repeats is silent or one is missing."""

    def __init__(self, topic: str, safety: Safety) -> None:
        self._topic, self._timeout_ns = topic, safety.emergency_stop_timeout_s * 1e9
        self._discovery_ns = safety.discovery_s * 1e9
        self.is_known = False
        """True once every publisher has been heard, or has had time to be. A released one may be heard first."""
        self._publishers: dict[Hashable, _Publisher] = {}
        self._indistinct = False

    def hear(self, publisher: Hashable, pressed: bool | None, steady_ns: int) -> None:
        """`publisher` is None where ROS does not say who sent a message. `pressed` is None if it can't be read."""
        if publisher not in self._publishers or (publisher is None and self._publishers[None].lost_ns is not None):
            self._publishers[publisher] = _Publisher(pressed, False, steady_ns, steady_ns, steady_ns)
        self._publishers[publisher].hear(pressed, steady_ns)
        self._retire()

    def set_publishers(self, present: Collection[Hashable], latched: Collection[Hashable], steady_ns: int) -> None:
        """Call it regularly with the publishers that are in the graph, and those of them that are transient local."""
        self._indistinct = None in self._publishers and len(present) > 1
        for name, publisher in self._publishers.items():
            if name in present or (name is None and present and publisher.lost_ns is None):
                publisher.listed, publisher.latched, publisher.lost_ns = True, name is None or name in latched, None
            elif publisher.lost_ns is None and (publisher.listed or steady_ns - publisher.last_ns > self._timeout_ns):
                publisher.lost_ns = steady_ns
        if self._publishers and not self.is_known:
            waited = steady_ns - min(one.first_ns for one in self._publishers.values()) > self._discovery_ns
            self.is_known = waited or None in self._publishers or set(present) <= self._publishers.keys()
        self._retire()

    def problem(self, steady_ns: int) -> str | None:
        """Why the robot may not move, once anything has been heard."""
        publishers = self._publishers.values()
        if any(one.pressed and one.lost_ns is None for one in publishers):
            return PRESSED
        if any(one.lost_ns is not None for one in publishers):
            return f"The emergency stop lost its publisher on {self._topic}. Start that driver again."
        if any(self._is_silent(one, steady_ns) for one in publishers):
            return (
                f"The emergency stop on {self._topic} no longer repeats its state, so it counts as pressed. "
                "Check its driver and its link, or raise safety.emergency_stop_timeout_s."
            )
        if any(one.pressed is None for one in publishers):
            return f"The emergency stop's button is not in the messages on {self._topic}. Correct its index."
        if self._indistinct:
            return (
                f"The emergency stop has several publishers on {self._topic}, and this ROS distribution does not say "
                "which of them sent a message. Give each its own topic, and list those in safety.emergency_stop."
            )
        return None

    def _is_silent(self, publisher: _Publisher, steady_ns: int) -> bool:
        if publisher.period_ns is None:
            return False
        return steady_ns - publisher.last_ns > max(self._timeout_ns, _MISSED_PERIODS * publisher.period_ns)

    def _retire(self) -> None:
        """Forgets a lost publisher that has a successor, and one that only came to release the stop."""
        for name, lost in [entry for entry in self._publishers.items() if entry[1].lost_ns is not None]:
            successor = next((one for one in self._publishers.values() if one.replaces(lost)), None)
            passing = lost.pressed is False and not lost.latched and lost.period_ns is None
            if successor:
                successor.is_replacement = True
            if successor or (passing and len(self._publishers) > 1):
                del self._publishers[name]
