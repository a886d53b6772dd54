"""Everything that the node does because of Fast DDS: it selects a transport profile, and notices a lost port.

Fast DDS can leave a process listening on a shared-memory port that no sender can open. Senders replace the port of a
process that stalls for a second. If several do so just as it wakes, one may delete the port that it has moved to. The
process then misses some or all senders for good, perhaps only an emergency stop, and Fast DDS reports nothing. Deleting
the files in /dev/shm, as systemd does at logout, has the same effect on later senders.

Its rmw also loses a guard condition that is triggered just as the executor wakes. The node's watch timer covers that.
"""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

from rclpy.node import Node

from flower_vla_ros.common.environment import CONFIG, DDS_PROFILE_VARIABLES
from flower_vla_ros.control.causes import Code, StopCause
from flower_vla_ros.errors import FlowerError

JAZZY_RCLPY = 7

_LOCK = re.compile(r"(/dev/shm/fast\w+_port(\d+))_el")
"""Only a port's listener holds this file."""
_FIRST_PORT = 7400
"""The first RTPS port. On the ports below it, ROS learns only the names of other nodes."""
_PERIOD_S = 0.5
"""Longer than the third of a second that a listener takes to leave a port that was replaced in good order."""


PORT_LOST = StopCause(Code.CONNECTION_LOST, "Fast DDS lost this node's shared-memory port.")
RECONNECTED = StopCause(
    Code.CONNECTION_LOST, "Fast DDS lost this node's shared-memory port, so the node has reconnected."
)


class LostPortError(FlowerError):
    """To hear every sender again, create a node in a new context while `reserving_ports` of the old one."""


def rclpy_major_version() -> float:
    """Tells the ROS distribution, also where ROS_DISTRO is not set. An rclpy without metadata counts as the newest."""
    return min((int(found.version.split(".")[0]) for found in metadata.distributions(name="rclpy")), default=math.inf)


def transport_environment() -> dict[str, str]:
    """Selects the Fast DDS profile that carries camera frames without loss, unless the user has set a profile."""
    if any(os.environ.get(name) for name in DDS_PROFILE_VARIABLES):
        return {}
    # The variable was renamed after Jazzy. With both set, Fast DDS reads it twice and complains.
    variable = DDS_PROFILE_VARIABLES[rclpy_major_version() <= JAZZY_RCLPY]
    # Humble only adds a loopback transport to a profile's own, whose UDP would still reach the network.
    local = os.environ.get("ROS_LOCALHOST_ONLY") == "1"
    return {variable: str(CONFIG / ("fastdds_localhost.xml" if local else "fastdds.xml"))}


@contextmanager
def reserving_ports(node: Node) -> Iterator[None]:
    """Keeps `node`'s port numbers taken, even once it is destroyed, so that a new node gets other ones.

    The last sender to let go of a lost port deletes whichever port has its number by then.
    """
    keeper = Node(
        "_lost_ports",
        context=node.context,
        use_global_arguments=False,
        enable_rosout=False,
        start_parameter_services=False,
    )
    try:
        yield
    finally:
        keeper.destroy_node()


def listening_ports(process: int | str = "self") -> set[Path]:
    """The process's shared-memory ports that carry topics and services. With another middleware there are none."""
    files = []
    for descriptor in Path(f"/proc/{process}/fd").iterdir():
        with suppress(FileNotFoundError):  # Another thread has closed it.
            files.append(str(descriptor.readlink()))
    return {Path(lock[1]) for lock in map(_LOCK.match, files) if lock and int(lock[2]) >= _FIRST_PORT}


class PortWatch:
    """Raises LostPortError from `check` once a port has been lost. Create it after the node."""

    def __init__(self) -> None:
        self._inodes: dict[Path, int | None] = dict.fromkeys(listening_ports())
        self._missed: set[Path] = set()
        self._due_s = 0.0

    def check(self) -> None:
        if time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + _PERIOD_S
        missed = {port for port in self._inodes if not self._is_mapped(port)}
        if lost := missed & self._missed:
            raise LostPortError(f"Fast DDS lost this process's port, {min(lost)}, so messages were missed. Restart it.")
        self._missed = missed

    def _is_mapped(self, port: Path) -> bool:
        """Whether this process has the file that senders would open now."""
        try:
            inode = port.stat().st_ino
        except FileNotFoundError:
            return False
        # The map takes milliseconds to read, so it is read only when the file has changed.
        if inode != self._inodes[port] and f"{port}\n".encode() in Path("/proc/self/maps").read_bytes():
            self._inodes[port] = inode
        return inode == self._inodes[port]
