"""Declares each parameter of the node once. The command-line options and the launch arguments are derived from it.

`flower-vla --help` imports this module, so it must not import NumPy.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from flower_vla_ros.common.config_files import StrictModel, validate
from flower_vla_ros.common.limits import MAX_INSTRUCTION_CHARACTERS
from flower_vla_ros.errors import FlowerError

NODE_NAME = "flower_vla"
DEMO_NAMESPACE = "flower_demo"
LOCKSTEP_DEADLINE_S = 600
"""How long to wait for a server's answer when the simulator waits for it too."""

Mode = Literal["auto", "sync", "async", "average", "rtc"]
_OptionalText = Annotated[str | None, BeforeValidator(lambda text: None if text == "" else text)]


class ModelOptions(StrictModel):
    """The options of every command that loads a checkpoint. The checkpoint or the machine decides those left unset."""

    preset: _OptionalText = Field(
        None, description="Name of the published checkpoint that this one is a copy or a fine-tune of."
    )
    stats: _OptionalText = Field(
        None, description="Name of one of the checkpoint's sets of action statistics, or a file that holds them."
    )
    action_space: _OptionalText = Field(
        None, description="Action space to use if the checkpoint has several: joint_single, eef_delta or bimanual_nav."
    )
    device: _OptionalText = Field(
        None, description="Device to run the model on: cuda, cuda:1 or cpu. The default is a GPU, if there is one."
    )
    dtype: _OptionalText = Field(
        None, description="Precision of the model: float32 or bfloat16. The default is the fastest on the device."
    )
    fast: bool | None = Field(
        None, description="Use the fast path. With false, the model runs eagerly, as in training."
    )
    compile: bool | None = Field(
        None,
        description="Compile the model's blocks on a GPU. By default this is tried, and skipped with a warning if it "
        "fails.",
    )
    kernels: bool | None = Field(None, description="Use the fused Triton kernels on a GPU. By default they are off.")

    def load_options(self) -> dict[str, Any]:
        """The options that are set, as keywords for `load_policy`."""
        return self.model_dump(include=set(ModelOptions.model_fields), exclude_none=True)


class ServerOptions(StrictModel):
    """How to reach a policy that runs on a server."""

    token_file: str = Field(
        "", description="File that holds the server's token. By default the token is read from FLOWER_VLA_TOKEN."
    )
    ca_file: str = Field("", description="PEM certificate with which to verify a wss:// server.")
    spec_file: str = Field("", description="File that describes the policy on a stock openpi server.")
    deadline_s: float = Field(
        0.0, ge=0, description="Seconds to wait for each answer from a server. With 0, the default of 2 s applies."
    )


class Schedule(StrictModel):
    """When predictions are made, and how their chunks are joined."""

    mode: Mode = Field(
        "auto",
        description="How chunks follow each other. With sync, the robot waits for each prediction. With async, each "
        "new chunk replaces the current one. With average, overlapping chunks are averaged. With rtc (real-time "
        "chunking), each chunk continues the last. The default, auto, chooses by the policy and the machine's speed.",
    )
    replan_steps: int = Field(
        0, ge=0, description="Number of policy steps between predictions. With 0, the checkpoint decides."
    )
    inference_timeout_s: float = Field(
        30.0, gt=0, description="Seconds after which a prediction counts as hung, which stops the robot."
    )
    seed: int = Field(
        -1,
        ge=-1,
        description="Seed of the sampler's noise, used again after each reset, and of the simulator's scenes. With "
        "-1, the default, the noise is random.",
    )


class Parameters(ModelOptions, ServerOptions, Schedule):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    robot: str = Field("", description="Name of a shipped robot profile, or the path of a profile.")
    checkpoint: str = Field(
        "", description="Policy to run: a Hugging Face id, a folder, a file, ws://host:port, or demo."
    )
    instruction: str = Field(
        "",
        max_length=MAX_INSTRUCTION_CHARACTERS,
        description="What the robot is to do, until another instruction arrives on ~/instruction.",
    )
    autostart: bool = Field(False, description="Start once without a call to ~/start, as soon as all inputs arrive.")
    dry_run: bool = Field(
        False, description="Send nothing to the robot. Commands are logged and published on ~/dry_run instead."
    )
    sim: Literal["", "mujoco", "gazebo"] = Field(
        "", description="Simulator to start beside the node: mujoco or gazebo."
    )
    use_sim_time: bool = Field(False, description="Take the time from /clock.")
    lockstep: bool = Field(
        False,
        description="Make the simulator wait for each command, so that a slow machine changes no result. This implies "
        "use_sim_time.",
    )
    delay_ms: float = Field(
        0.0, ge=0, le=10_000, description="Milliseconds of simulated time that each prediction takes in lockstep."
    )
    namespace: str = Field(
        "",
        pattern=r"^/?([A-Za-z_][A-Za-z0-9_]*/?)*$",
        description="Namespace of the node and of the profile's relative topics.",
    )

    @model_validator(mode="after")
    def _lockstep_fits(self) -> "Parameters":
        if self.delay_ms and not self.lockstep:
            raise ValueError("delay_ms is simulated only in lockstep. Add lockstep:=true, or remove delay_ms.")
        if self.lockstep and self.sim not in ("", "mujoco"):
            raise ValueError(f"{self.sim} can't wait for each command. Remove lockstep:=true, or use sim:=mujoco.")
        return self


def is_text(name: str) -> bool:
    """Whether the parameter holds text, rather than a flag or a number."""
    field = Parameters.model_fields[name]
    return isinstance(field.default, str) or field.annotation == str | None


def resolve(given: Mapping[str, Any]) -> Parameters:
    """Fills in the defaults. Without a robot, they select the bundled simulator, in a namespace of its own."""
    if given.get("sim") == "gazebo":
        given = {**given, "use_sim_time": True}  # Gazebo stamps its messages with simulation time only.
    parameters = validate(Parameters, given, "parameters")
    if parameters.robot:
        return parameters
    robot = "sim_arm" if parameters.action_space in ("joint_single", "eef_delta") else "sim_bimanual"
    demo = {"robot": robot, "checkpoint": "demo", "sim": "mujoco", "namespace": DEMO_NAMESPACE}
    chosen = {name: value for name, value in given.items() if value != ""}
    return validate(Parameters, {"autostart": True, **demo, **chosen}, "parameters")


def read_settings(words: Iterable[str]) -> dict[str, Any]:
    """Reads arguments of the form name:=value. Each value stays text until its parameter's type converts it."""
    settings = {}
    for word in words:
        name, separator, value = word.partition(":=")
        if not separator or name in settings:
            problem = "is given twice" if separator else "is not of the form name:=value"
            raise FlowerError(f"The argument {word!r} {problem}. Give each once, and quote one that has spaces.")
        settings[name] = value
    return settings
