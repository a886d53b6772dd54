"""Listens to each publisher of the profile's emergency stops, and tells the supervisor when their state changes."""

import time

from rclpy.qos import DurabilityPolicy

from flower_vla_ros.control.emergency_stop import EmergencyStop
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.ros.subscriptions import MatchedSubscription


class EmergencyStopTopics:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._topics: list[tuple[MatchedSubscription, EmergencyStop]] = []
        self._reported: tuple[bool, str | None] | None = None

    def add(self, subscription: MatchedSubscription) -> None:
        self._topics.append((subscription, EmergencyStop(subscription.topic, self._supervisor.profile.safety)))

    def hear(self, index: int, pressed: bool | None) -> None:
        """Takes the message that the subscription at `index` is delivering."""
        subscription, stop = self._topics[index]
        stop.hear(subscription.sender, pressed, time.monotonic_ns())
        if subscription.sender is None or not stop.is_known:
            # A second publisher must be noticed before its message can release the first one's stop.
            subscription.match()
            self.watch_graph()
        self._report()

    def watch_graph(self) -> None:
        for subscription, stop in self._topics:
            offers = {bytes(one.endpoint_gid): one.qos_profile.durability for one in subscription.publishers}
            latched = [gid for gid, durability in offers.items() if durability == DurabilityPolicy.TRANSIENT_LOCAL]
            stop.set_publishers(offers, latched, time.monotonic_ns())
        self._report()

    def _report(self) -> None:
        stops = [stop for _, stop in self._topics]
        problem = next(filter(None, (stop.problem(time.monotonic_ns()) for stop in stops)), None)
        if not (problem or (stops and all(stop.is_known for stop in stops))):
            return
        if (state := (bool(problem), problem)) != self._reported:
            self._reported = state
            self._supervisor.on_emergency_stop(*state)
