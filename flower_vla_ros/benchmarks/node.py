"""Times the node through real topics: its share of the latency, the evenness of its commands, and how soon it stops.

The node runs in a process of its own, with a generated FLOWER. This process is the robot and its two cameras.
"""

import os
import tempfile
import time
from array import array
from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from geometry_msgs.msg import Twist
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from sensor_msgs.msg import CompressedImage, Image, JointState
from std_msgs.msg import String
from std_srvs.srv import Trigger
from trajectory_msgs.msg import JointTrajectory

from flower_vla_ros.benchmarks import BenchSettings, Report, in_new_process, percentiles_ms, processor
from flower_vla_ros.benchmarks.model import write_checkpoint
from flower_vla_ros.bringup import run_node
from flower_vla_ros.common.environment import isolated_environment
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.loading import load_policy
from flower_vla_ros.policy import ActionChunk, Observation, Policy, PolicyRequest, PolicySpec
from flower_vla_ros.robots.action_map import describe_actions, describe_state
from flower_vla_ros.robots.channels import BASE
from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import Profile, load_profile
from flower_vla_ros.ros.runtime import LATCHED, ros_context
from flower_vla_ros.sim.mujoco.world import STEP_NS, World
from flower_vla_ros.sim.tasks import TASKS, draw_layout, episode_random

_TASK = TASKS["bimanual-pick"]
_DISTINCT_FRAMES = 11
_CAMERA_RATE_HZ = 30
_TURN_RAD_S = 0.1
_PATIENCE_S = 300


class _Turning(Policy):
    """Does the model's work and reports how long that took, but answers with a slow turn on the spot."""

    def __init__(self, model: Policy, profile: Profile, durations: Any, *, rtc: bool) -> None:
        self._model, self._durations = model, durations
        space, cameras = "bimanual_nav", tuple(profile.cameras)
        meanings = {
            "actions": describe_actions(profile, space),
            "state": describe_state(profile, space),
            "action_width": None,
        }
        self._spec = model.spec.model_copy(
            update={"action_space": space, "cameras": cameras, "rate_hz": 30, "continues_prefix": rtc, **meanings}
        ).with_square_images(model.spec.preprocessing[0].resize)

    @property
    def spec(self) -> PolicySpec:
        return self._spec

    def infer(self, requests: Sequence[PolicyRequest]) -> list[ActionChunk]:
        observation, model = requests[0].observation, self._model
        images = dict(zip(model.spec.cameras, observation.images.values(), strict=True))
        began = time.perf_counter()
        model.predict(Observation(images, observation.instruction, np.zeros(len(model.spec.state))))
        self._durations.put(time.perf_counter() - began)
        row = [*np.asarray(observation.state), 0, _TURN_RAD_S]
        return [ActionChunk(np.tile(row, (self.spec.chunk_length, 1)), self.spec.action_names)]


def _run_node(robot: Path, checkpoint: Path, options: dict[str, Any], durations: Any, rtc: bool) -> None:
    import torch

    from flower_vla_ros.models.flower.random_weights import INSTRUCTION

    torch.set_num_threads(max(torch.get_num_threads() - 1, 1))
    policy = _Turning(load_policy(checkpoint, **options), load_profile(robot), durations, rtc=rtc)
    given = {"robot": str(robot), "instruction": INSTRUCTION, "inference_timeout_s": _PATIENCE_S}
    run_node(given, lambda _: policy, ["--ros-args", "--log-level", "error"])


def _frame(pixels: Any, *, jpeg: bool) -> Any:
    if jpeg:
        return CompressedImage(format="jpeg", data=array("B", cv2.imencode(".jpg", pixels)[1].tobytes()))
    height, width, _ = pixels.shape
    return Image(height=height, width=width, encoding="rgb8", step=3 * width, data=array("B", pixels.tobytes()))


class _Robot(Node):
    """Times are wall-clock seconds, as the stamps are."""

    def __init__(self, profile: Profile, settings: BenchSettings) -> None:
        super().__init__("robot")
        self._world = World(_TASK)
        self._world.reset(draw_layout(_TASK, episode_random(0, 0)))
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self)
        self.filming, self.frame_s, self.moved_s, self._stepped_s = True, 0.0, 0.0, time.time()
        self.commands: list[tuple[float, float]] = []
        self.chunks: list[tuple[float, float]] = []
        width, height = settings.camera_width, settings.camera_height
        texture = np.random.default_rng(0).integers(0, 256, (height // 8 + 1, width // 8 + 1, 3), np.uint8)
        pixels = cv2.resize(texture, (width, height))
        # The node stops if a picture never changes while the base turns.
        frames = [_frame(np.roll(pixels, shift, axis=1), jpeg=settings.jpeg) for shift in range(_DISTINCT_FRAMES)]
        self._frames = cycle(frames)
        self._cameras = [self.create_publisher(type(frames[0]), c.topic, 2) for c in profile.cameras.values()]
        self._joints = self.create_publisher(JointState, profile.joint_states[0].topic, 2)
        self._start: Any = self.create_client(Trigger, "flower_vla/start")
        self.create_subscription(Twist, "cmd_vel", self._on_command, 10)
        for output in profile.outputs:
            if output.type == "JointTrajectory":  # The arms stay where they are, but the node needs a listener.
                self.create_subscription(JointTrajectory, output.topic, lambda _: None, 1, raw=True)
        self.create_subscription(JointTrajectory, "flower_vla/action_chunk", self._on_chunk, 10)
        self.sent_s: list[float] = []
        self.create_subscription(
            JointState, "flower_vla/commands", lambda sent: self.sent_s.append(stamp_ns(sent) / 1e9), 100
        )
        self.status = ""
        self.create_subscription(String, "flower_vla/status", lambda text: setattr(self, "status", text.data), LATCHED)
        self.create_timer(1 / _CAMERA_RATE_HZ, self._sense)

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise FlowerError(f"The node has not answered for {_PATIENCE_S} s. Its status is {self.status!r}.")
            self._executor.spin_once(timeout_sec=0.1)

    def set_turning(self) -> None:
        """Starts the node, and returns once the base turns."""
        self.filming, since_s = True, time.time()
        self.wait_for(self._start.service_is_ready)

        def started() -> bool:
            answer = self._start.call_async(Trigger.Request())
            self.wait_for(answer.done)
            return bool(answer.result().success)

        self.wait_for(started)
        self.wait_for(lambda: self.is_turning and self.commands[-1][0] > since_s and self.status.startswith("policy"))

    @property
    def is_turning(self) -> bool:
        return bool(self.commands and self.commands[-1][1] and time.time() - self.commands[-1][0] < 0.1)

    def watch_base(self, seconds: float) -> None:
        """Steps the physics in time with the clock, so that `moved_s` is exact."""
        timer, end_s = self.create_timer(STEP_NS / 1e9, self._step), time.time() + seconds
        self.wait_for(lambda: time.time() > end_s)
        self.destroy_timer(timer)

    def _step(self) -> None:
        while self._stepped_s + STEP_NS / 1e9 <= time.time():
            yaw = self._world.state.base[2]
            self._world.step()
            self._stepped_s += STEP_NS / 1e9
            if abs(self._world.state.base[2] - yaw) > 0.1 * _TURN_RAD_S * STEP_NS / 1e9:
                self.moved_s = self._stepped_s

    def _sense(self) -> None:
        joints = JointState(name=_TASK.robot.joints, position=self._world.joint_positions.tolist())
        frame = next(self._frames)
        joints.header.stamp = frame.header.stamp = self.get_clock().now().to_msg()
        self._joints.publish(joints)
        if self.filming:
            self.frame_s = stamp_ns(joints) / 1e9
            for camera in self._cameras:
                camera.publish(frame)

    def _on_command(self, message: Any) -> None:
        self.commands.append((time.time(), message.angular.z))
        self._step()
        self._world.drives.command(dict(zip(BASE, (message.linear.x, message.angular.z), strict=True)), 0)

    def _on_chunk(self, message: Any) -> None:
        self.chunks.append((stamp_ns(message) / 1e9, time.time()))


def _write_profile(path: Path, jpeg: bool) -> Profile:
    profile = load_profile(_TASK.robot.profile)
    cameras = {role: camera.model_copy(update={"compressed": jpeg}) for role, camera in profile.cameras.items()}
    profile = profile.model_copy(update={"cameras": cameras, "urdf": _TASK.robot.urdf})
    path.write_text(profile.model_dump_json(exclude_defaults=True))
    return profile


def _measure(robot: _Robot, profile: Profile, runs: int, durations: Any, kill: Callable[[], None]) -> dict[str, Any]:
    robot.set_turning()
    robot.wait_for(
        lambda: (
            robot.status.startswith("stopped")
            or (len(robot.chunks) > runs and robot.commands[-1][0] > robot.chunks[runs][1])
        )
    )
    if robot.status.startswith("stopped"):
        raise FlowerError(f"The node {robot.status} Run the benchmark on an idle machine.")
    # The first prediction warms up, and on a GPU captures the graph.
    inference_s = np.array([durations.get() for _ in range(runs + 1)][1:])
    stamped_s, planned_s = np.array(robot.chunks[1 : runs + 1]).T
    heard_s = [at_s for at_s, _ in robot.commands]
    commanded_s = np.array([heard_s[bisect(heard_s, at_s)] for at_s in planned_s])
    timings = {
        "inference": inference_s,
        "node_share": planned_s - stamped_s - inference_s,
        "wait_for_next_command": commanded_s - planned_s,
        "period_error": abs(np.diff(robot.sent_s) - profile.period_s),
        # This process also sends the frames and steps the physics, and hears nothing meanwhile.
        "period_error_as_heard": abs(np.diff(heard_s) - profile.period_s),
    }
    figures = {
        f"{name}_{key}": ms for name, times in timings.items() for key, ms in percentiles_ms(times.tolist()).items()
    }

    robot.filming = False
    robot.watch_base(profile.safety.max_input_age_s + 1)
    figures["last_frame_to_hold_ms"] = 1e3 * (robot.commands[-3][0] - robot.frame_s)
    assert profile.base
    braking_s = max(rates.max_velocity / rates.acceleration for rates in (profile.base.forward, profile.base.yaw))
    figures["last_frame_to_hold_bound_ms"] = 1e3 * (profile.safety.max_input_age_s + braking_s + 2 * profile.period_s)
    robot.set_turning()
    robot.watch_base(0.15)
    kill()
    killed_s, timeout_s = time.time(), profile.outputs_for(BASE)[0].controller_timeout_s or 0
    robot.watch_base(timeout_s + 0.5)
    figures["sigkill_to_rest_ms"] = 1e3 * (robot.moved_s - killed_s)
    figures["sigkill_to_rest_bound_ms"] = 1e3 * (timeout_s + 2 * profile.period_s)
    return {name: round(value, 2) for name, value in figures.items()}


def run(settings: BenchSettings) -> Report:
    os.environ.update(isolated_environment())
    runs = settings.runs or (100 if settings.size == "small" else 10)
    spawn = get_context("spawn")
    durations = spawn.SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="flower-bench-") as scratch, ros_context():
        folder, path = settings.weights or Path(scratch), Path(scratch, "robot.yaml")
        checkpoint, options = in_new_process(write_checkpoint, folder, settings.model_copy(update={"views": 2}))
        profile = _write_profile(path, settings.jpeg)
        node = spawn.Process(target=_run_node, args=(path, checkpoint, options, durations, settings.prefix))
        node.start()
        try:
            figures = _measure(_Robot(profile, settings), profile, runs, durations, node.kill)
        finally:
            node.kill()
    conditions = settings.model_dump(exclude={"runs", "views", "batch", "clients", "weights"})
    rates = {"camera_rate_hz": _CAMERA_RATE_HZ, "command_rate_hz": profile.command_rate_hz}
    return Report(conditions | rates | {"hardware": processor(), "chunks": runs}, [figures])
