"""The node's parameters, each declared once, and what follows from those that were given."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from flower_vla_ros.common.config_files import read_yaml, validate
from flower_vla_ros.common.limits import MAX_INSTRUCTION_CHARACTERS
from flower_vla_ros.control.scheduler import Schedule
from flower_vla_ros.errors import FlowerError

NODE_NAME = "flower_vla"
DEMO_NAMESPACE = "flower_demo"
LOCKSTEP_DEADLINE_S = 600
"""For a server's answer, where a simulator waits for it."""


class Parameters(Schedule):
    """An empty text means that the checkpoint, its preset or the machine decides."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    robot: str = Field("", description="A shipped profile's name, or a profile's path.")
    checkpoint: str = Field("", description="A hub id, a folder, a file, ws://host:port, or demo.")
    preset: str = Field("", description="The published checkpoint that this one is a copy or a fine-tune of.")
    stats: str = Field("", description="One of the checkpoint's sets of action statistics, or a file of them.")
    action_space: str = Field("", description="joint_single, eef_delta or bimanual_nav, if the checkpoint has several.")
    instruction: str = Field("", max_length=MAX_INSTRUCTION_CHARACTERS, description="Until one comes on ~/instruction.")
    device: str = Field("", description="cuda, cuda:1 or cpu. By default a GPU, if there is one.")
    dtype: str = Field("", description="float32 or bfloat16. By default the fastest that the device has.")
    token_file: str = Field("", description="Holds a server's token. By default FLOWER_VLA_TOKEN does.")
    ca_file: str = Field("", description="The PEM certificate that vouches for a wss:// server.")
    spec_file: str = Field("", description="Describes the policy on a stock openpi server.")
    deadline_s: float = Field(0.0, ge=0, description="For each answer from a server; 0 takes the default of 2 s.")
    autostart: bool = Field(False, description="Start once, as soon as every input is there.")
    dry_run: bool = Field(False, description="Hold no command publisher, and show commands on ~/dry_run.")
    sim: Literal["", "mujoco", "gazebo"] = Field("", description="The simulator to start beside the node.")
    use_sim_time: bool = Field(False, description="Follow /clock.")
    lockstep: bool = Field(False, description="The simulator waits for each command. Implies use_sim_time.")
    delay_ms: float = Field(0.0, ge=0, le=10_000, description="In lockstep, the simulated time of each prediction.")
    namespace: str = Field(
        "", pattern=r"^/?([A-Za-z_][A-Za-z0-9_]*/?)*$", description="Of the node, and of relative topics."
    )

    @model_validator(mode="after")
    def _lockstep_fits(self) -> "Parameters":
        if self.delay_ms and not self.lockstep:
            raise ValueError("delay_ms is simulated only in lockstep. Add lockstep:=true, or drop it.")
        if self.lockstep and self.sim not in ("", "mujoco"):
            raise ValueError(f"{self.sim} can't wait for each command. Drop lockstep:=true, or use sim:=mujoco.")
        return self


def resolve(given: Mapping[str, Any]) -> Parameters:
    """With no robot, the bundled policy drives the bundled simulator, where it can't disturb a real one."""
    if given.get("sim") == "gazebo":
        given = {**given, "use_sim_time": True}  # It has no other time to stamp with.
    parameters = validate(Parameters, given, "parameters")
    if parameters.robot:
        return parameters
    robot = "sim_arm" if parameters.action_space in ("joint_single", "eef_delta") else "sim_bimanual"
    demo = {"robot": robot, "checkpoint": "demo", "sim": "mujoco", "namespace": DEMO_NAMESPACE}
    chosen = {name: value for name, value in given.items() if value != ""}
    return validate(Parameters, {"autostart": True, **demo, **chosen}, "parameters")


def read_settings(words: Iterable[str]) -> dict[str, Any]:
    """Parameters written as name:=value. A value is text until its parameter's type converts it."""
    settings = {}
    for word in words:
        name, separator, value = word.partition(":=")
        if not separator or name in settings:
            problem = "is given twice" if separator else "is not of the form name:=value"
            raise FlowerError(f"The argument {word!r} {problem}. Give each once, and quote one that has spaces.")
        settings[name] = value
    return settings


def read_parameter_file(path: Path) -> dict[str, Any]:
    """This node's values in a ROS parameter file. Later sections win, and other nodes' are left alone."""
    sections = [values for name, values in _sections(read_yaml(path), "", path) if name in ("**", "*", NODE_NAME)]
    if not sections:
        raise FlowerError(
            f"{path} has no section for this node. Begin it with `/**:` and, indented, `ros__parameters:`."
        )
    # A blank text is an empty one. Any other blank is an error, or `dry_run:` would quietly mean false.
    texts = {name for name, field in Parameters.model_fields.items() if field.default == ""}
    given = (item for section in sections for item in section.items())
    values = {name: value for name, value in given if value is not None or name not in texts}
    validate(Parameters, values, path)
    return values


def _sections(tree: Any, node: str, path: Path) -> list[tuple[str, dict[str, Any]]]:
    found = []
    for key, branch in tree.items() if isinstance(tree, dict) else ():
        if key == "ros__parameters" and isinstance(branch, dict):
            found.append((node.rpartition("/")[2], branch))
        elif isinstance(branch, dict):
            found += _sections(branch, str(key), path)
        elif branch is not None:
            raise FlowerError(
                f"{path}: {key!r} would be ignored, as it is not under `ros__parameters:`. Indent it there with spaces."
            )
    return found
