"""The parameters of a controller or driver that matter to an output, and the values under which it moves wrongly."""

from collections.abc import Iterator, Mapping
from typing import Any

from flower_vla_ros.robots.command_topics import GOAL_TYPES, Output
from flower_vla_ros.robots.profile import Profile

SERVO_OUTPUT = "moveit_servo.command_out_topic"
_TIMEOUTS = ("cmd_vel_timeout", "reference_timeout", "moveit_servo.incoming_command_timeout")
_SERVO_UNITS = "moveit_servo.command_in_type"
_FRAMES, _TIPS = ("robot_base_link", "base_frame"), ("end_effector_link", "end_effector_frame")
_EPSILON = "default_grasp_epsilon.outer"
_SCALING_INTERFACES = ("speed_scaling_interface_name", "speed_scaling.state_interface")
_SCALING_FACTOR = "speed_scaling.initial_scaling_factor"
_NAMES = {
    "Float64MultiArray": ("joints", "interface_name", "interface_names"),
    "JointTrajectory": (
        "joints",
        "allow_partial_joints_goal",
        "command_interfaces",
        "interpolate_from_desired_state",
        "interpolation_method",
        "open_loop_control",
        "state_publish_rate",
        "use_sim_time",
        *_SCALING_INTERFACES,
        _SCALING_FACTOR,
    ),
    "Twist": _TIMEOUTS,
    "TwistStamped": (*_TIMEOUTS, _SERVO_UNITS, SERVO_OUTPUT),
    "PoseStamped": (*_FRAMES, *_TIPS),
    "GripperCommand": (_EPSILON,),
}

Settings = Mapping[str, Any]
"""The parameters that a node has, of those that it was asked for. Empty ones are left out."""


def parameter_names(output: Output) -> list[str]:
    gains = [name for joint in output.wire_names for name in _gains(joint)] if output.type == "JointTrajectory" else []
    return [*_NAMES.get(output.type, ()), *gains]


def samples_late(settings: Settings) -> bool:
    """Whether this is Humble's trajectory controller, whose first cycle after a message repeats the last command.

    It declares every key of its YAML file, so it may report interpolate_from_desired_state, which it does not use.
    """
    return "state_publish_rate" in settings or (
        "open_loop_control" in settings and "interpolate_from_desired_state" not in settings
    )


def scales_time(settings: Settings) -> bool:
    """Whether a speed slider can slow the controller's trajectories."""
    return any(name in settings for name in _SCALING_INTERFACES) or settings.get(_SCALING_FACTOR, 1) != 1


def faults(profile: Profile, output: Output, settings: Settings) -> Iterator[str]:
    """Each completes the sentence "The controller behind the topic ...", and says how to fix it."""
    if output.type in GOAL_TYPES:
        yield from _gripper_faults(profile, output, settings)
        return
    ours = output.wire_names
    theirs = list(settings.get("joints", ours))
    if output.type == "Float64MultiArray" and theirs != ours:
        yield f"orders its joints {theirs}, but the profile has {ours}. Make the order the same."
    if set(ours) - set(theirs) or (set(theirs) - set(ours) and not settings.get("allow_partial_joints_goal")):
        yield f"has the joints {theirs}, and would reject the profile's {ours}. Make them the same."
    for kind in (settings.get("interface_name", "position"), *settings.get("interface_names", ())):
        if kind != "position":
            yield f"would take positions for its {kind} interface. Use one with interface_name: position."
    if output.type == "JointTrajectory":
        yield from _trajectory_faults(ours, settings)
    if settings.get(_SERVO_UNITS) == "unitless":
        yield "would scale twists as a joystick's. Set its command_in_type: speed_units."
    for name in (name for name in _TIMEOUTS if name in settings):
        # Only the tricycle controller's is an integer, and it counts milliseconds.
        unit, seconds = (" ms", settings[name] / 1e3) if isinstance(settings[name], int) else ("", settings[name])
        if not 0 < seconds <= (output.controller_timeout_s or 0):
            yield (
                f"has {name} {settings[name]:g}{unit}, but the profile's controller_timeout_s is "
                f"{output.controller_timeout_s}. Make them the same."
            )
    if effector := profile.end_effector:
        for name, link in (dict.fromkeys(_FRAMES, effector.frame) | dict.fromkeys(_TIPS, effector.tip_link)).items():
            if link and settings.get(name, link) != link:
                yield f"has {name} {settings[name]!r}, but the profile's end_effector has {link!r}. Make them the same."


def _gains(joint: str) -> tuple[str, str]:
    return f"gains.{joint}.p", f"gains.{joint}.ff_velocity_scale"


def _trajectory_faults(joints: list[str], settings: Settings) -> Iterator[str]:
    flags = ["interpolate_from_desired_state"] * (not samples_late(settings)) + ["open_loop_control"]
    interfaces = list(settings.get("command_interfaces", ["position"]))
    if interfaces == ["velocity"] and settings.get("open_loop_control"):
        fix = "interpolate_from_desired_state instead" if len(flags) > 1 else "the position interface"
        yield f"has open_loop_control on a velocity interface, which switches its feedback off. Use {fix}."
    if any(name in settings for name in flags) and not any(settings.get(name) for name in flags):
        yield f"starts each trajectory from the measured state, so a stream would jerk. Set its {flags[0]}: true."
    if settings.get("interpolation_method") == "none":
        yield "has interpolation_method: none, so it would stand still or move in steps. Set it to splines."
    if "position" not in interfaces:
        for joint in joints:
            if not any(settings.get(name) for name in _gains(joint)):
                yield f"has no gains for {joint} on its {interfaces[0]} interface, so it would not move. Set them."


def _gripper_faults(profile: Profile, output: Output, settings: Settings) -> Iterator[str]:
    gripper = profile.grippers[output.joints[0]]
    # A Franka hand's command is half its width. It lets go if it stops further than the tolerance from its goal.
    width = 2 * abs(gripper.open - gripper.closed)
    if settings.get(_EPSILON, width) < width:
        yield (
            f"would let go of any object wider than {settings[_EPSILON] * 1e3:g} mm. Set inner and outer of "
            "default_grasp_epsilon to 0.08 in its franka_gripper_node.yaml, and start it again."
        )
