"""Finds a profile's topics in a bag, under whatever namespace they were recorded."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from flower_vla_ros.control.parameters import NODE_NAME
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.profile import Profile

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


def _expanded(topic: str) -> str:
    return NODE_NAME + topic[1:] if topic.startswith("~") else topic


def mask_topic(camera_topic: str) -> str:
    """`X/image_raw` and `X/image_raw/compressed` have their masks on `X/target_mask`."""
    stem, slash, _ = camera_topic.removesuffix("/compressed").rpartition("/")
    return f"{stem}{slash}target_mask"


class Topics:
    def __init__(self, path: Path, types: Mapping[str, str], profile: Profile, namespace: str | None) -> None:
        """`types` gives the message type of each topic that has messages in the bag."""
        self._path, self._types = path, types
        self._prefix = self._likeliest_prefix(profile) if namespace is None else f"/{namespace.strip('/')}".rstrip("/")

    def find(self, topic: str, *types: str) -> str | None:
        """The name of a profile's topic in the bag, or None.

        A camera may have been recorded through its compressed topic.
        """
        name = self._resolved(topic)
        names = [name, f"{name}/compressed"] if types == IMAGE_TYPES else [name]
        found = next((name for name in names if name in self._types), None)
        if found and self._types[found] not in types:
            raise FlowerError(
                f"{self._path}: {found} is a {self._types[found]}, but the profile needs a {' or '.join(types)}. "
                "Use the profile that it was recorded with."
            )
        return found

    def require(self, label: str, topic: str, *types: str) -> str:
        if found := self.find(topic, *types):
            return found
        raise FlowerError(
            f"{self._path} has no messages on {self._resolved(topic)} ({label}), only on {sorted(self._types)}. "
            "Record that topic, or correct the profile or --namespace."
        )

    def _resolved(self, topic: str) -> str:
        return topic if topic.startswith("/") else f"{self._prefix}/{_expanded(topic)}"

    def _likeliest_prefix(self, profile: Profile) -> str:
        topics = [camera.topic for camera in profile.cameras.values()]
        topics += [source.topic for source in profile.joint_states] + [output.topic for output in profile.outputs]
        wanted = {_expanded(topic) for topic in ("~/commands", "~/episode", *topics)}
        ends = [f"/{topic}{tail}" for topic in wanted if not topic.startswith("/") for tail in ("", "/compressed")]
        votes = Counter(name.removesuffix(end) for name in self._types for end in ends if name.endswith(end))
        best = sorted(prefix for prefix, count in votes.items() if count == max(votes.values()))
        if len(best) > 1:
            raise FlowerError(
                f"{self._path} has this robot's topics under {[prefix or '/' for prefix in best]}. "
                "Choose one with --namespace."
            )
        return best[0] if best else ""
