"""Subscriptions that adapt their QoS to their publishers'."""

from collections import deque
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy
from rclpy.subscription import Subscription, SubscriptionEventCallbacks  # Its own module was renamed after Humble.

from flower_vla_ros.errors import FlowerError

_DEPTH = 5
_REMEMBERED = 100


def interface(name: str) -> Any:
    """Imports the class for a name such as package/msg/Name or package/action/Name."""
    package, kind, class_name = name.split("/")
    try:
        return getattr(import_module(f"{package}.{kind}"), class_name)
    except (ImportError, AttributeError) as error:
        raise FlowerError(f"Cannot import {name} ({error}). Install {package}, and source its workspace.") from None


def full_name(endpoint: Any) -> str:
    """The name of the node that has this publisher or subscription, with its namespace."""
    return f"{endpoint.node_namespace.rstrip('/')}/{endpoint.node_name}"


def quiet_subscription(
    node: Node, kind: Any, topic: str, callback: Callable[..., None], qos: QoSProfile, depth: int = 0, **options: Any
) -> Any:
    """A subscription without rclpy's handler for incompatible QoS, which warns and slows every turn of the executor."""
    qos = QoSProfile(depth=depth or qos.depth, reliability=qos.reliability, durability=qos.durability)
    quiet = SubscriptionEventCallbacks(use_default_callbacks=False)
    return node.create_subscription(kind, topic, callback, qos, event_callbacks=quiet, **options)


class MatchedSubscription:
    """Is reliable if every publisher is, since best effort loses large messages. Otherwise it is best effort."""

    def __init__(
        self,
        node: Node,
        message_type: Any,
        topic: str,
        callback: Callable[[Any], None],
        *,
        reliability: str = "auto",
        latched: bool = False,
    ) -> None:
        """With `latched`, it also receives the last message from each transient-local publisher."""
        self._node, self._type, self._callback = node, message_type, callback
        self.topic: str = node.resolve_topic_name(topic)
        self.type_name = f"{message_type.__module__.split('.')[0]}/msg/{message_type.__name__}"
        self._reliability, self._latched = reliability, latched
        self._subscriptions: dict[tuple[bool, bool], Any] = {}
        self.publishers: list[Any] = []
        self.received = 0
        self.last: Any = None
        self.received_ns = 0
        self.arrived_ns = 0
        """The wall time at which the middleware had the last message, before the executor did. 0 if it does not say."""
        self.sender: bytes | None = None
        """The GID of the last message's publisher. ROS reports it from Kilted on."""
        self._kept: deque[Any] = deque(maxlen=_REMEMBERED)
        self._skipped: list[Any] = []
        self.match()

    def ignore_latched_from(self, earlier: "MatchedSubscription") -> None:
        """Ignores latched messages that `earlier` has already received. They count if they are published again."""
        self._kept, self._skipped = earlier._kept, list(earlier._kept)

    @property
    def qos(self) -> str:
        return " and ".join(sorted({"reliable" if reliable else "best effort" for reliable, _ in self._subscriptions}))

    def match(self) -> None:
        """Adapts the QoS to the current publishers. Call it regularly, as they come and go."""
        self.publishers = self._node.get_publishers_info_by_topic(self.topic)
        offers = [
            (qos.reliability == ReliabilityPolicy.RELIABLE, qos.durability == DurabilityPolicy.TRANSIENT_LOCAL)
            for qos in (publisher.qos_profile for publisher in self.publishers)
        ]
        if self._latched:
            # These are added and never replaced, or a message sent once could fall between two subscriptions.
            wanted = {
                (True, False),
                *self._subscriptions,
                *((reliable, reliable and kept) for reliable, kept in offers),
            }
        elif self._reliability != "auto":
            wanted = {(self._reliability == "reliable", False)}
        elif offers or not self._subscriptions:
            wanted = {(bool(offers) and all(reliable for reliable, _ in offers), False)}
        else:
            return
        for key in self._subscriptions.keys() - wanted:
            self._node.destroy_subscription(self._subscriptions.pop(key))
        for reliable, kept in wanted - self._subscriptions.keys():
            qos = QoSProfile(
                depth=_DEPTH,
                reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT,
                durability=DurabilityPolicy.TRANSIENT_LOCAL if kept else DurabilityPolicy.VOLATILE,
            )
            # rclpy would warn of each incompatible publisher, although another of our subscriptions receives it.
            subscription = quiet_subscription(self._node, self._type, self.topic, self._receiver(kept=kept), qos)
            self._subscriptions[reliable, kept] = subscription

    def close(self) -> None:
        while self._subscriptions:
            self._node.destroy_subscription(self._subscriptions.popitem()[1])

    def mismatch(self) -> str | None:
        """Why a publisher on this topic can't be received, if there is such a publisher."""
        for publisher in self.publishers:
            if publisher.topic_type != self.type_name:
                return f"{self.topic} is a {publisher.topic_type}, not a {self.type_name}. Correct the profile."
            if self._reliability == "reliable" and publisher.qos_profile.reliability != ReliabilityPolicy.RELIABLE:
                return f"{self.topic} is best effort, but the profile asks for reliable. Remove `reliability`."
        return None

    def _receiver(self, *, kept: bool) -> Callable[..., None]:
        """rclpy passes a message's details only to a callback that needs two arguments, and not at all on Humble."""
        if hasattr(Subscription, "CallbackType"):
            return lambda message, details: self._receive(message, details, kept=kept)
        return lambda message: self._receive(message, {}, kept=kept)

    def _receive(self, message: Any, details: Mapping[str, Any], *, kept: bool) -> None:
        if kept:
            if message in self._skipped:
                return
            self._kept.append(message)
        self.sender = bytes(gid["data"]) if (gid := details.get("publisher_gid")) else None
        self.arrived_ns = details.get("received_timestamp", 0)
        self.received += 1
        self.last, self.received_ns = message, self._node.get_clock().now().nanoseconds
        self._callback(message)
