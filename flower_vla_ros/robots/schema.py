"""The sections of a robot profile. docs/profiles.md describes each key."""

import math
from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_serializer, model_validator

from flower_vla_ros.common.config_files import StrictModel
from flower_vla_ros.robots.command_topics import TOPIC_PATTERN, GripperRange, TeleopStream

_UNITS = {"rad": ("rad", 1.0), "deg": ("rad", 180 / math.pi), "m": ("m", 1.0), "mm": ("m", 1000.0)}
_DEFAULT_RAMP_S = 0.2
_DEFAULT_LEAD_S = 0.25


class Topic(StrictModel):
    """A section that may be abbreviated to just its topic name."""

    topic: str = Field(pattern=TOPIC_PATTERN)

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"topic": data} if isinstance(data, str) else data


class Camera(Topic):
    compressed: bool | None = None
    reliability: Literal["auto", "reliable", "best_effort"] = "auto"
    encoding: str | None = None
    turn: Literal["none", "left", "right", "half", "flip_vertical", "flip_horizontal"] = "none"

    @property
    def is_compressed(self) -> bool:
        return self.topic.endswith("/compressed") if self.compressed is None else self.compressed


class JointStates(Topic):
    prefix: str = ""


class Button(Topic):
    index: int | None = Field(
        None, ge=0, description="Index in a Joy message's buttons. Without it, the topic is a Bool."
    )


class Rates(StrictModel):
    max_velocity: float = Field(gt=0)
    max_acceleration: float | None = Field(None, gt=0)
    max_lead: float | None = Field(None, gt=0)
    deadband: float = Field(0, ge=0)

    @property
    def acceleration(self) -> float:
        return self.max_acceleration or self.max_velocity / _DEFAULT_RAMP_S

    @property
    def lead(self) -> float:
        return self.max_lead or self.max_velocity * _DEFAULT_LEAD_S


class Joint(StrictModel):
    unit: Literal["rad", "deg", "m", "mm"]
    min: float | None = None
    max: float | None = None
    max_velocity: float | None = Field(None, gt=0)
    max_acceleration: float | None = Field(None, gt=0)
    max_lead: float | None = Field(None, gt=0)
    scale: float = 1.0
    offset: float = 0.0
    continuous: bool | None = None

    @model_validator(mode="after")
    def _turns_if_continuous(self) -> "Joint":
        if self.continuous and self.si_unit != "rad":
            raise ValueError(f"continuous is true, but the unit is {self.unit}. Use rad or deg, or remove continuous.")
        return self

    @model_validator(mode="after")
    def _invertible(self) -> "Joint":
        if self.scale == 0:
            raise ValueError("scale is 0, which can't be inverted. Use 1, or -1 for a joint that turns the other way.")
        return self

    @property
    def si_unit(self) -> str:
        return _UNITS[self.unit][0]

    @property
    def per_si(self) -> float:
        return _UNITS[self.unit][1]


class Gripper(StrictModel):
    open: float
    closed: float
    state: GripperRange | None = None
    mimics: tuple[str, ...] = ()
    binary: bool = False
    stroke_s: float = Field(0.2, ge=0)
    hysteresis: float = Field(0.1, ge=0, lt=0.5)
    min_dwell_s: float = Field(0, ge=0)

    @model_validator(mode="after")
    def _has_length(self) -> "Gripper":
        if self.open == self.closed:
            raise ValueError(f"open and closed are both {self.open}. Give the command for each state.")
        return self

    def command(self, opening: float) -> float:
        return self.closed * (1 - opening) + self.open * opening

    def opening(self, command: float) -> float:
        return (command - self.closed) / (self.open - self.closed)


class Workspace(StrictModel):
    min: tuple[float, float, float]
    max: tuple[float, float, float]
    tolerance: float = Field(0.02, ge=0)

    @model_validator(mode="after")
    def _has_volume(self) -> "Workspace":
        if any(low >= high for low, high in zip(self.min, self.max, strict=True)):
            raise ValueError(f"min {list(self.min)} must be below max {list(self.max)} on x, y and z.")
        return self


class EndEffector(StrictModel):
    frame: str = Field(min_length=1)
    pose_topic: str | None = Field(None, pattern=TOPIC_PATTERN)
    tip_link: str | None = None
    workspace: Workspace
    linear: Rates
    angular: Rates
    pointing_down: tuple[float, float, float] | None = None
    # LIBERO's controller has a stiffness of 150 and critical damping, so it lags by 2 / sqrt(150) seconds.
    response_s: float = Field(0.163, ge=0)

    @model_validator(mode="after")
    def _has_one_source(self) -> "EndEffector":
        if (self.pose_topic is None) == (self.tip_link is None):
            raise ValueError("give either pose_topic (a PoseStamped) or tip_link (a link of the URDF).")
        return self


class Base(StrictModel):
    forward: Rates
    yaw: Rates


class Teleop(StrictModel):
    inputs: tuple[TeleopStream, ...] = ()
    button: Button | None = None
    takeover_deadband: float = Field(0.02, gt=0)
    timeout_s: float = Field(0.25, gt=0, le=1)


class Tolerance(StrictModel):
    """A distance, for what turns and for what slides."""

    rad: float = Field(gt=0)
    m: float = Field(gt=0)

    def of(self, si_unit: str) -> float:
        return self.rad if si_unit == "rad" else self.m


class Safety(StrictModel):
    max_input_age_s: float = Field(0.5, gt=0, le=10)
    blend_s: float = Field(1.0, gt=0)
    emergency_stop: tuple[Button, ...] = ()
    emergency_stop_timeout_s: float = Field(0.5, gt=0, le=5)
    grasp_settle_s: float = Field(0.3, gt=0)
    discovery_s: float = Field(2.0, gt=0)
    rival_quiet_s: float = Field(1.5, gt=0)
    max_clock_offset_s: float = Field(0.01, ge=0, le=0.02)
    dead_man: Button | None = None
    dead_man_timeout_s: float = Field(0.5, gt=0, le=5)
    settle_s: float = Field(0.25, gt=0, le=10)
    max_jump: Tolerance = Tolerance(rad=0.15, m=0.03)
    max_disagreement: Tolerance = Tolerance(rad=0.05, m=0.01)
    max_frozen_s: float = Field(1.0, gt=0)
    max_following_error: Tolerance = Tolerance(rad=0.25, m=0.05)
    max_lag_s: float = Field(0.75, gt=0, le=10)
    max_response_s: float = Field(2.0, gt=0)
    max_blocked_s: float = Field(6.0, gt=0)
    max_blind_motion: Tolerance = Tolerance(rad=1.0, m=0.3)
    black_level: int = Field(12, ge=0, le=255)

    @field_validator("emergency_stop", "dead_man", mode="before")
    @classmethod
    def _names_a_button(cls, button: Any, info: ValidationInfo) -> Any:
        if button is None:
            raise ValueError("it is blank, so the robot would run without it. Give its topic, or remove the key.")
        return [button] if info.field_name == "emergency_stop" and not isinstance(button, list | tuple) else button

    @model_serializer(mode="wrap")
    def _without_blanks(self, serialize: Any) -> Any:
        return {key: value for key, value in serialize(self).items() if value is not None}


class Column(StrictModel):
    """One value of a LeRobot feature. The robot's value is scale * value + offset."""

    name: str
    scale: float
    offset: float = 0.0


class DataSet(StrictModel):
    """Which features of a LeRobot data set hold this robot's cameras and channels."""

    cameras: dict[str, str] = Field({})
    actions: dict[str, Column] = Field({})
    state: dict[str, Column] = Field({})
