"""Notices when Fast DDS has left this process listening on a shared-memory port that no sender can open.

Senders replace the port of a process that stalls for a second. If several do so just as it wakes, one may delete the
port that it has moved to. It then misses some or all of them for good, perhaps only an emergency stop, and Fast DDS
reports nothing. Deleting the files in /dev/shm, as systemd does at logout, has the same effect on later senders.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rclpy.node import Node

from flower_vla_ros.errors import FlowerError

_LOCK = re.compile(r"(/dev/shm/fast\w+_port\d+)_el")
"""Only a port's listener holds this file."""
_PERIOD_S = 0.5
"""Longer than the third of a second that a listener takes to leave a port that was replaced in good order."""


class LostPortError(FlowerError):
    """Only a node in a new context, and on `other_ports`, hears every sender again."""


@contextmanager
def other_ports(node: Node) -> Iterator[None]:
    """Keeps `node`'s ports taken, even once it is destroyed.

    The last sender to let go of a lost port deletes whichever port has its number by then.
    """
    keeper = Node("_lost_ports", context=node.context, use_global_arguments=False, enable_rosout=False)
    try:
        yield
    finally:
        keeper.destroy_node()


class PortWatch:
    """Make it once the node exists. With another middleware it has no port to watch."""

    def __init__(self) -> None:
        links = (os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir())
        self._inodes: dict[str, int | None] = {lock[1]: None for lock in map(_LOCK.match, links) if lock}
        self._deleted: set[str] = set()
        self._due_s = 0.0

    def check(self) -> None:
        if time.monotonic() < self._due_s:
            return
        self._due_s = time.monotonic() + _PERIOD_S
        deleted = set(filter(self._is_deleted, self._inodes))
        if lost := deleted & self._deleted:
            raise LostPortError(f"Fast DDS lost this process's port, {min(lost)}, and messages with it. Start again.")
        self._deleted = deleted

    def _is_deleted(self, port: str) -> bool:
        inode = 0
        with suppress(FileNotFoundError):
            inode = Path(port).stat().st_ino
        # The map takes milliseconds to read, so it is read only when the file has changed.
        if inode != self._inodes[port] and f"{port} (deleted)".encode() in Path("/proc/self/maps").read_bytes():
            return True
        self._inodes[port] = inode
        return False
