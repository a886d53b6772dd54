"""Writes the messages of a simulated robot to a rosbag2 bag, without ROS."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from flower_vla_ros.common.atomic_write import atomic
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Floats, Image
from flower_vla_ros.robots.channels import Values
from flower_vla_ros.robots.command_topics import Output
from flower_vla_ros.sim.mujoco.kinematics import ToolPose

_NONE = np.empty(0)


class Bag:
    """Every message is stamped and received at `time_ns`. Topics are recorded as if in the root namespace."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._store = writer, get_typestore(Stores.ROS2_JAZZY)
        self._types: dict[str, Any] = {
            name.rpartition("/")[2]: kind
            for name, kind in self._store.types.items()
            if name.startswith(("builtin_interfaces", "std_msgs", "geometry_msgs", "sensor_msgs", "trajectory_msgs"))
        }
        self._connections: dict[str, Any] = {}
        self.time_ns = 0

    def text(self, topic: str, text: str) -> None:
        self._write(topic, self._new("String", text))

    def image(self, topic: str, frame: str, pixels: Image) -> None:
        (height, width), encoding = pixels.shape[:2], "rgb8" if pixels.ndim == 3 else "mono8"
        step = pixels.size // height
        self._write(topic, self._new("Image", self._header(frame), height, width, encoding, 0, step, pixels.ravel()))

    def joints(self, topic: str, names: tuple[str, ...], positions: Floats, velocities: Floats) -> None:
        self._write(topic, self._new("JointState", self._header(""), list(names), positions, velocities, _NONE))

    def pose(self, topic: str, frame: str, pose: ToolPose) -> None:
        value = self._new("Pose", self._new("Point", *pose.position), self._new("Quaternion", *pose.quaternion))
        self._write(topic, self._new("PoseStamped", self._header(frame), value))

    def command(self, output: Output, values: Values, duration_s: float) -> None:
        """Writes a command. Only the output types of the simulator's own profiles are supported."""
        numbers = [values[name] for name in output.channels]
        if output.type == "JointTrajectory":
            duration = self._new("Duration", *divmod(round(duration_s * 1e9), 10**9))
            point = self._new("JointTrajectoryPoint", np.array(numbers), _NONE, _NONE, _NONE, duration)
            unstamped = self._new("Header", self._new("Time", 0, 0), "")
            message = self._new("JointTrajectory", unstamped, list(output.joints), [point])
        else:
            twist = [numbers[0], 0, 0, 0, 0, numbers[1]] if output.drives == "base" else numbers
            message = self._new("Twist", self._new("Vector3", *twist[:3]), self._new("Vector3", *twist[3:]))
            if output.type == "TwistStamped":
                message = self._new("TwistStamped", self._header("base_link"), message)
        self._write(output.topic, message)

    def _new(self, kind: str, *fields: Any) -> Any:
        return self._types[kind](*fields)

    def _header(self, frame: str) -> Any:
        return self._new("Header", self._new("Time", *divmod(self.time_ns, 10**9)), frame)

    def _write(self, topic: str, message: Any) -> None:
        kind = message.__msgtype__
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(f"/{topic}", kind, typestore=self._store)
        self._writer.write(self._connections[topic], self.time_ns, self._store.serialize_cdr(message, kind))


@contextmanager
def new_bag(path: Path) -> Iterator[Bag]:
    """Opens a new bag, as MCAP with compressed chunks. Its folder appears only when it is complete."""
    if path.exists():
        raise FlowerError(f"{path} exists already, and a recording is never overwritten. Give a new folder's name.")
    with atomic(path) as draft:
        writer = Writer(draft, version=8, storage_plugin=StoragePlugin.MCAP)
        writer.set_compression(CompressionMode.STORAGE, CompressionFormat.ZSTD)
        with writer:
            yield Bag(writer)
