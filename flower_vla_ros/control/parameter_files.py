"""Reads a ROS parameter file, and selects its sections by the node's full name as rclpy does.

rcl's own parser is not used for the values: it turns the instruction `no` into a flag, and `007` into a number.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flower_vla_ros.common.config_files import read_yaml, validate
from flower_vla_ros.control.parameters import NODE_NAME, Parameters, is_text
from flower_vla_ros.errors import FlowerError


class ParameterFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._sections: dict[str, dict[str, Any]] = {}
        for pattern, values in self._find_sections(read_yaml(path), ""):
            self._sections.setdefault(pattern, {}).update(values)

    def peek(self, *nodes: str) -> dict[str, Any]:
        """The unchecked values of the sections that match any of these full node names. Later sections win."""
        values = {name: value for section in self._matching(nodes) for name, value in section.items()}
        for name in [name for name, value in values.items() if value is None and name in Parameters.model_fields]:
            # Otherwise a blank `dry_run:` would quietly mean false.
            if not is_text(name):
                raise FlowerError(f"{self._path}: {name} has no value. Give it one.")
            del values[name]
        return values

    def values(self, *nodes: str) -> dict[str, Any]:
        """The same values, checked. A file that has nothing for the node is an error."""
        nodes = nodes or (f"/{NODE_NAME}",)
        if not self._matching(nodes):
            raise FlowerError(
                f"{self._path} has no section for this node, {nodes[0]}. Its sections are {list(self._sections)}. "
                "Set the namespace to match one, or begin a section with `/**:` and, indented, `ros__parameters:`."
            )
        values = self.peek(*nodes)
        validate(Parameters, values, self._path)
        return values

    def _matching(self, nodes: tuple[str, ...]) -> list[dict[str, Any]]:
        return [values for pattern, values in self._sections.items() if any(_matches(pattern, n) for n in nodes)]

    def _find_sections(self, tree: Any, pattern: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields each `ros__parameters` mapping, with the keys above it joined into a name such as /left/**."""
        for key, branch in tree.items() if isinstance(tree, dict) else ():
            if key == "ros__parameters" and isinstance(branch, dict):
                yield pattern, branch
            elif isinstance(branch, dict):
                yield from self._find_sections(branch, f"{pattern}/{str(key).strip('/')}".rstrip("/"))
            elif branch is not None:
                raise FlowerError(
                    f"{self._path}: {key!r} would be ignored, as it is not under `ros__parameters:`. "
                    "Indent it there with spaces."
                )


def _matches(pattern: str, node: str) -> bool:
    """In a section's name, `*` stands for one part of the node's name and `**` for any number of parts."""
    wildcards = {"*": r"/\w+", "**": r"(/\w+)*"}
    expression = "".join(wildcards.get(part, re.escape(f"/{part}")) for part in pattern.split("/")[1:])
    return re.fullmatch(expression, node) is not None
