"""Records the expert as a person's demonstrations would be recorded."""

from collections.abc import Iterator
from dataclasses import dataclass

from flower_vla_ros.data.rosbag_topics import mask_topic
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.demos.bag_writer import Bag
from flower_vla_ros.sim.demos.expert import PERIOD_S, RATE_HZ, Expert
from flower_vla_ros.sim.demos.perturbed_starts import Mishaps
from flower_vla_ros.sim.mujoco.world import STEP_NS, World
from flower_vla_ros.sim.tasks import Task, choose_action_space, draw_layout, episode_random

_PERIOD_NS = round(PERIOD_S * 1e9)
_RESTING_FRAMES = 3
"""Frames recorded after a success, so that a policy learns to hold still with the cube in its gripper."""
_PAUSE_NS = 2 * 10**9
"""The pause between episodes, so that no input of one counts as recent in the next."""


@dataclass(frozen=True)
class Demonstration:
    frames: int
    kept: bool


class Collector:
    def __init__(self, task: Task, action_space: str | None, size: int, *, masks: bool, mishap_share: float) -> None:
        self._task, self._size, self._masks, self._mishap_share = task, size, masks, mishap_share
        self.action_space = choose_action_space(task, action_space)
        self._profile = load_profile(task.robot.profile)
        self._outputs = self._profile.outputs_for([n for n in self._profile.action_channels(self.action_space) if n])
        self._world, self._expert = World(task), Expert(task)
        self._mishaps = Mishaps(self._world)

    def record(self, bag: Bag, seed: int, episodes: int) -> Iterator[Demonstration]:
        bag.time_ns = _PAUSE_NS
        bag.text(self._profile.description_topic, self._task.robot.description)
        for episode in range(episodes):
            random = episode_random(seed, episode, "collection")
            self._world.reset(draw_layout(self._task, random))
            if random.random() < self._mishap_share:
                self._mishaps.cause(random)
            bag.time_ns += _PAUSE_NS
            yield self._demonstrate(bag)

    def _demonstrate(self, bag: Bag) -> Demonstration:
        world = self._world
        bag.text("flower_vla/instruction", world.layout.instruction)
        # Messages of one moment may be read back in any order, so the markers get moments of their own.
        bag.time_ns += STEP_NS
        bag.text("flower_vla/episode", "start")
        bag.time_ns += STEP_NS
        frames = at_rest = 0
        while at_rest < _RESTING_FRAMES and frames < self._task.time_limit_s * RATE_HZ:
            self._sense(bag)
            move = self._expert.move(world.state)
            values = self._expert.channels(move)
            for output in self._outputs:
                bag.command(output, values, PERIOD_S)
            world.drives.command({name: values[name] for out in self._outputs for name in out.channels}, PERIOD_S)
            world.step(_PERIOD_NS // STEP_NS)
            bag.time_ns += _PERIOD_NS
            frames, at_rest = frames + 1, at_rest + move.finished
        bag.text("flower_vla/episode", "stop" if world.success else "discard")
        return Demonstration(frames, world.success)

    def _sense(self, bag: Bag) -> None:
        world, profile, size = self._world, self._profile, self._size
        bag.joints(
            profile.joint_states[0].topic, self._task.robot.joints, world.joint_positions, world.joint_velocities
        )
        if (effector := profile.end_effector) and effector.pose_topic:
            bag.pose(effector.pose_topic, effector.frame, world.tool_pose)
        for role, camera in profile.cameras.items():
            frame = f"{role}_camera"
            if self._masks:
                pixels, mask = world.render_with_mask(role, size, size)
                bag.image(mask_topic(camera.topic), frame, mask)
            else:
                pixels = world.render(role, size, size)
            bag.image(camera.topic, frame, pixels)
