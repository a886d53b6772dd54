"""Reads a rosbag2 through a robot profile: first its commands and markers, then its sensors."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from flower_vla_ros.common.config_files import check_yaml_size
from flower_vla_ros.control.sensor_buffer import SensorBuffer
from flower_vla_ros.data.action_labels import CommandLog
from flower_vla_ros.data.episodes import Arrival, Episode, RecordedFrame, Span, needs_pose
from flower_vla_ros.data.rosbag_topics import IMAGE_TYPES, Topics, mask_topic
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Image
from flower_vla_ros.robots.action_map import ActionMap
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.command_topics import GOAL_TYPES, Stream, named_positions, read_mirror, stamp_ns
from flower_vla_ros.robots.image_decoding import decode_image
from flower_vla_ros.robots.pose import Pose
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.robots.schema import JointStates

_JOINT_STATE, _STRING = "sensor_msgs/msg/JointState", "std_msgs/msg/String"
_Adder = Callable[[Any, int, SensorBuffer], None]


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Damage surfaces from rosbags, SQLite, zstd, lz4 or struct, each with its own errors.
        raise FlowerError(
            f"Cannot read the bag {path}: {str(error).rstrip('.') or type(error).__name__}. If its recording was cut "
            "off, try `ros2 bag reindex` or `mcap recover`; otherwise copy it again, or leave it out."
        ) from None


@contextmanager
def open_bag(path: Path, profile: Profile, namespace: str | None = None) -> Iterator["Bag"]:
    check_yaml_size(path / "metadata.yaml")
    with ExitStack() as stack:
        with _readable(path):
            # Humble's SQLite bags hold no message definitions.
            reader = stack.enter_context(AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)))
        yield Bag(path, reader, profile, namespace)


class _Texts:
    """The messages of a String topic, with their times."""

    def __init__(self) -> None:
        self.times_ns: list[int] = []
        self.texts: list[str] = []

    def add(self, time_ns: int, text: str) -> None:
        if self.texts[-1:] != [text]:
            self.times_ns.append(time_ns)
            self.texts.append(text)

    def at(self, time_ns: int) -> str:
        index = bisect_right(self.times_ns, time_ns)
        return self.texts[index - 1] if index else ""

    def changes(self, start_ns: int, end_ns: int) -> list[int]:
        return self.times_ns[bisect_right(self.times_ns, start_ns) : bisect_left(self.times_ns, end_ns)]


class Bag:
    def __init__(self, path: Path, reader: AnyReader, profile: Profile, namespace: str | None) -> None:
        self.path, self._reader, self._profile = path, reader, profile
        types = {connection.topic: connection.msgtype for connection in reader.connections if connection.msgcount}
        self._topics = Topics(path, types, profile, namespace)
        self._sensors: Iterator[Arrival] | None = None
        self._ahead: Arrival | None = None

        names = ("~/instruction", "~/active_instruction", "~/authority", profile.description_topic)
        asked, active, self._authority, descriptions = logs = [_Texts() for _ in names]
        texts = {self._topics.find(name, _STRING): log for name, log in zip(names, logs, strict=True)}
        readers, marker_topic = self._command_readers(), self._topics.find("~/episode", _STRING)
        log, markers = CommandLog(profile), []
        for topic, received_ns, message in self._messages({*readers, *texts, marker_topic}):
            if topic in readers:
                log.add(self._command_time(message, received_ns), readers[topic](message))
            elif topic == marker_topic:
                markers.append((received_ns, message.data.strip().lower()))
            else:
                texts[topic].add(received_ns, message.data)
        self._instructions = active if any(active.texts) else asked
        self._commands = log.commands()
        self._bounds = self._episode_bounds(markers)
        self.channels = self._commands.channels
        self.description = descriptions.at(reader.end_time) or None
        self.unmarked_s = (reader.duration - sum(end - start for start, end, _ in self._bounds)) / 1e9
        self.numbers = range(len(self._bounds))

    def episode(self, number: int) -> Episode:
        start_ns, end_ns, discarded = self._bounds[number]
        changes = {*self._instructions.changes(start_ns, end_ns), *self._authority.changes(start_ns, end_ns)}
        spans = (
            Span(start, end, self._instructions.at(start), self._authority.at(start) == "policy")
            for start, end in pairwise([start_ns, *sorted(changes), end_ns])
        )
        return Episode(number, tuple(spans), self._commands.between(start_ns, end_ns), discarded)

    def arrivals(self, episode: Episode, mapping: ActionMap) -> Iterator[Arrival]:
        # One pass serves all episodes, since a bag without an index can't seek.
        if self._sensors is None:
            self._sensors = self._sensor_arrivals(mapping)
            self._ahead = next(self._sensors, None)
        while self._ahead and self._ahead[0] < episode.end_ns:
            if self._ahead[0] >= episode.start_ns:
                yield self._ahead
            self._ahead = next(self._sensors, None)

    def _messages(self, topics: Collection[str | None]) -> Iterator[tuple[str, int, Any]]:
        connections = [connection for connection in self._reader.connections if connection.topic in topics]
        missing = sum(connection.msgcount for connection in connections)
        with _readable(self.path):
            for connection, received_ns, data in self._reader.messages(connections) if connections else ():
                missing -= 1
                yield connection.topic, received_ns, self._reader.deserialize(data, connection.msgtype)
            if missing > 0:
                # An MCAP reader skips what it doesn't recognise.
                raise ValueError(f"{missing} of the messages that it lists are not there")

    def _command_readers(self) -> Mapping[str, Callable[[Any], Values]]:
        if mirror := self._topics.find("~/commands", _JOINT_STATE):
            return {mirror: read_mirror}
        outputs = [output for output in self._profile.outputs if output.type not in GOAL_TYPES]
        readers = {name: one.read for one in outputs if (name := self._topics.find(one.topic, one.ros_type))}
        if not readers:
            self._topics.require(f"or on the outputs {[one.topic for one in outputs]}", "~/commands", _JOINT_STATE)
        return readers

    def _command_time(self, message: Any, received_ns: int) -> int:
        stamp = stamp_ns(message) if self._profile.stamps == "header" else 0
        return (
            stamp if stamp and abs(stamp - received_ns) <= self._profile.safety.max_input_age_s * 1e9 else received_ns
        )

    def _episode_bounds(self, markers: list[tuple[int, str]]) -> list[tuple[int, int, bool]]:
        """For each episode: its start, its end, and whether it was discarded."""
        bounds: list[tuple[int, int, bool]] = []
        start_ns = None if markers and markers[0][1] == "start" else self._reader.start_time
        for time_ns, marker in [*markers, (self._reader.end_time, "stop")]:
            if marker not in ("start", "stop", "discard"):
                raise FlowerError(
                    f"{self.path} has the episode marker {marker!r:.80}. Use start, stop and discard only; "
                    "`ros2 bag convert` can leave the topic out."
                )
            if start_ns is not None and time_ns > start_ns:
                bounds.append((start_ns, time_ns, False))
            if marker == "discard" and bounds:
                bounds[-1] = (*bounds[-1][:2], True)
            start_ns = time_ns if marker == "start" else None
        return bounds

    def _sensor_arrivals(self, mapping: ActionMap) -> Iterator[Arrival]:
        profile, topics = self._profile, self._topics
        adders: list[tuple[str | None, _Adder]] = [
            (topics.require("joint_states", source.topic, _JOINT_STATE), partial(_add_joints, source))
            for source in profile.joint_states
        ]
        for role in mapping.spec.cameras:
            camera, feed = profile.cameras[role], _CameraFeed(profile, role)
            adders.append((topics.require(f"cameras.{role}", camera.topic, *IMAGE_TYPES), feed.add_frame))
            adders.append((topics.find(mask_topic(camera.topic), *IMAGE_TYPES), feed.add_mask))
        if profile.end_effector and profile.end_effector.pose_topic and any(map(needs_pose, mapping.spec.actions)):
            poses = Stream(type="PoseStamped", topic=profile.end_effector.pose_topic)
            adders.append((topics.require("pose_topic", poses.topic, poses.ros_type), partial(_add_pose, poses)))
        for topic, received_ns, message in self._messages([name for name, _ in adders]):
            yield from ((received_ns, partial(add, message, received_ns)) for name, add in adders if name == topic)


def _add_joints(source: JointStates, message: Any, received_ns: int, inputs: SensorBuffer) -> None:
    positions = named_positions(source.topic, source.prefix, message.name, message.position)
    inputs.add_joints(positions, stamp_ns(message), received_ns)


def _add_pose(stream: Stream, message: Any, received_ns: int, inputs: SensorBuffer) -> None:
    inputs.pose.add(Pose.from_values(stream.read(message)), stamp_ns(message), received_ns)


class _CameraFeed:
    def __init__(self, profile: Profile, role: str) -> None:
        self._role, self._camera = role, profile.cameras[role]
        self._mask_camera = self._camera.model_copy(update={"topic": mask_topic(self._camera.topic), "encoding": None})
        self._keep_ns = 4 * profile.safety.max_input_age_s * 1e9
        self._masks: dict[int, Callable[[], Image]] = {}

    def add_frame(self, message: Any, received_ns: int, inputs: SensorBuffer) -> None:
        frame = RecordedFrame(partial(decode_image, message, self._camera), stamp_ns(message), self._masks)
        inputs.cameras[self._role].add(frame, frame.stamp_ns, received_ns)

    def add_mask(self, message: Any, received_ns: int, inputs: SensorBuffer) -> None:
        if stamp := stamp_ns(message):
            self._masks[stamp] = partial(decode_image, message, self._mask_camera)
            while abs(stamp - (oldest := next(iter(self._masks)))) > self._keep_ns:
                del self._masks[oldest]
