"""Compares the live graph with a profile and a checkpoint. It creates no command publisher, so nothing moves."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
from rclpy.node import Node

from flower_vla_ros.control.causes import DISAGREEMENTS, StopCause
from flower_vla_ros.control.parameters import NODE_NAME, Parameters
from flower_vla_ros.control.sensor_buffer import Snapshot
from flower_vla_ros.control.supervisor import Supervisor
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.policy import Policy
from flower_vla_ros.robots.command_topics import GOAL_TYPES, stamp_ns
from flower_vla_ros.robots.profile import Profile
from flower_vla_ros.ros.command_publisher import CommandTopic
from flower_vla_ros.ros.fastdds import JAZZY_RCLPY, rclpy_major_version
from flower_vla_ros.ros.inputs import InputTopics
from flower_vla_ros.ros.outputs import CommandOutputs
from flower_vla_ros.ros.parameters import new_node
from flower_vla_ros.ros.runtime import STEADY, now, spin

_NODE_TOPICS = ("commands", "authority", "active_instruction", "episode")
_RANGE_MARGIN = 0.1


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    fault: str | None = None
    """What is wrong, and how to fix it."""


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    record_command: str


def check_graph(
    parameters: Parameters, profile: Profile, policy: Policy | None, seconds: float, pictures: Path
) -> Report:
    node = new_node(f"{NODE_NAME}_check", parameters)
    try:
        supervisor = Supervisor(profile, parameters)
        supervisor.set_policy(policy)
        inputs = InputTopics(node, supervisor)
        inputs.select_cameras()
        outputs = CommandOutputs(node, supervisor, dry_run=True)
        outputs.select(supervisor.channels)

        disagreements: list[StopCause | None] = []

        def watch_graph() -> None:
            disagreements.append(supervisor.sensors.disagreement(now(node).ros_ns))
            inputs.watch_graph()
            outputs.watch_graph(inputs.sensors)
            for sender in outputs.senders:
                sender.rival()  # Reads the commands that have arrived.

        node.create_timer(0.1, watch_graph, clock=STEADY)
        _listen(node, max(profile.safety.discovery_s, profile.safety.rival_quiet_s))
        before = [sensor.received for sensor in inputs.sensors]
        _listen(node, seconds)
        rates = [(sensor.received - count) / seconds for sensor, count in zip(inputs.sensors, before, strict=True)]
        inputs_ready = not supervisor.sensors.problem(now(node).ros_ns)
        findings = [*_sensors(node, supervisor, inputs, rates), *_robot(node, supervisor), *_outputs(outputs)]
        if doubt := next(filter(None, reversed(disagreements)), None):
            findings.append(Finding("measurements", "do not agree", doubt.message))
        if policy and inputs_ready:
            findings += _policy(policy, supervisor.sensors.snapshot(), parameters, pictures)
        return Report(findings, _record_command(node, profile, inputs))
    finally:
        node.destroy_node()


def _listen(node: Node, seconds: float) -> None:
    end_s = time.monotonic() + seconds
    spin(node, lambda: time.monotonic() >= end_s)


def _sensors(node: Node, supervisor: Supervisor, inputs: InputTopics, rates: list[float]) -> Iterator[Finding]:
    roles = {camera.topic: role for role, camera in inputs.cameras.items()}
    for sensor, rate in zip(inputs.sensors, rates, strict=True):
        message = sensor.last
        if message is None:
            offered = [name for name, kinds in node.get_topic_names_and_types() if sensor.type_name in kinds]
            own = f"{node.get_fully_qualified_name()}/"
            others = [name for name in offered if node.count_publishers(name) and not name.startswith(own)]
            silent = f"Start its driver, or correct the profile. Published topics of this type: {others}."
            yield Finding(sensor.topic, "no messages", sensor.mismatch() or silent)
            continue
        found = f"{rate:.1f} Hz, {sensor.qos}"
        if stamp_ns(message):
            found += f", stamped {(sensor.received_ns - stamp_ns(message)) / 1e6:.0f} ms before arrival"
        if hasattr(message, "encoding"):
            found += f", {message.width}x{message.height} {message.encoding}"
        elif hasattr(message, "format"):
            found += f", {message.format}"
        elif hasattr(message, "name"):
            found += f", joints {', '.join(message.name)}"
        problem = supervisor.sensors.pose.problem(now(node).ros_ns) if hasattr(message, "pose") else None
        if sensor.topic in roles:
            problem = supervisor.sensors.camera_problem(roles[sensor.topic], now(node).ros_ns)
        yield Finding(sensor.topic, found, problem.message if problem else None)


def _robot(node: Node, supervisor: Supervisor) -> Iterator[Finding]:
    moment = now(node)
    problems = [
        problem.message
        for timeline in supervisor.sensors.joints.values()
        if (problem := timeline.problem(moment.ros_ns)) and problem.code not in DISAGREEMENTS
    ]
    total = len(supervisor.sensors.joints)
    yield Finding("joint names", f"{total - len(problems)} of {total} found", " ".join(problems[:3]) or None)
    model, unusable = supervisor.description.model, supervisor.description.problem
    found, fault = f"known for {len(model.limits) if model else 0} joints", unusable.message if unusable else None
    if model and not problems:
        measured = supervisor.measured()
        fault = model.out_of_bounds(supervisor.channels, measured.commands, measured.pose)
    yield Finding("limits", found, fault)
    safety = supervisor.profile.safety
    buttons = [*(("emergency stop", button) for button in safety.emergency_stop), ("dead-man button", safety.dead_man)]
    for subject, button in buttons:
        if button:
            count = node.count_publishers(node.resolve_topic_name(button.topic))
            yield Finding(subject, f"{count} publishers", None if count else f"Publish {button.topic}.")


def _outputs(outputs: CommandOutputs) -> Iterator[Finding]:
    for sender in outputs.senders:
        found = f"{len(sender.listeners)} {'action servers' if sender.output.type in GOAL_TYPES else 'subscribers'}"
        controller = sender.listeners.controller
        if controller and (order := controller.settings.get("joints")):
            found += f", controller order {', '.join(order)}"
        if isinstance(sender, CommandTopic) and sender.output.type == "JointTrajectory":
            found += ", stamped points" if sender.points.can_stamp else ", one point at a time"
        problems = [sender.rival(), *(problem.message for problem in sender.problems())]
        yield Finding(sender.topic, found, next(filter(None, problems), None))


def _policy(policy: Policy, snapshot: Snapshot, parameters: Parameters, pictures: Path) -> Iterator[Finding]:
    spec = policy.spec
    state = [] if snapshot.state is None else snapshot.state.tolist()
    for dimension, value, (low, high) in zip(spec.state, state, spec.state_range, strict=False):
        margin = max(_RANGE_MARGIN * (high - low), 0.02)
        if not low - margin <= value <= high + margin:
            fix = f"Training saw {low:.3f} to {high:.3f}. Start from a pose like the recordings', or check its unit."
            yield Finding(f"state {dimension.name}", f"{value:.3f}", fix)
    try:
        observation = snapshot.observation(parameters.instruction)
        pictures.mkdir(parents=True, exist_ok=True)
        for role, frames in observation.images.items():
            path = pictures / f"{role}.png"
            path.write_bytes(cv2.imencode(".png", policy.model_view(frames[-1], role)[..., ::-1])[1].tobytes())
            yield Finding(f"picture {role}", f"saved as {path}")
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            policy.predict(observation).check_finite()
            seconds.append(time.perf_counter() - began)
    except FlowerError as error:
        yield Finding("inference", "failed", str(error))
        return
    budget_s = spec.chunk_length / (spec.rate_hz or 1) / 2
    found = f"{max(seconds[1:]) * 1e3:.0f} ms of the {budget_s * 1e3:.0f} ms that half a chunk lasts"
    fault: str | None = None
    if max(seconds[1:]) > budget_s and spec.chunk_length > 1 and parameters.mode != "sync":
        fault = "The robot would pause between chunks. Use a faster device, or accept that with mode:=sync."
    yield Finding("inference", found, fault)


def _record_command(node: Node, profile: Profile, inputs: InputTopics) -> str:
    others = [profile.description_topic, *(f"{NODE_NAME}/{name}" for name in _NODE_TOPICS)]
    topics = [sensor.topic for sensor in inputs.sensors] + [node.resolve_topic_name(topic) for topic in others]
    sim_time = " --use-sim-time" if node.get_parameter("use_sim_time").value else ""
    # Humble takes topics only positionally, and Lyrical only after --topics.
    flag = " --topics" if rclpy_major_version() >= JAZZY_RCLPY else ""
    return f"ros2 bag record{sim_time}{flag} {' '.join(topics)}"
