"""What is known of the world in Gazebo, and the targets for its servos."""

import math
from collections.abc import Mapping

import mujoco
import numpy as np

from flower_vla_ros.policy import Floats
from flower_vla_ros.sim.mujoco.model import BASE_JOINTS, STEP_S
from flower_vla_ros.sim.mujoco.world import STEP_NS, State, World
from flower_vla_ros.sim.tasks import CUBE_RESTING_M, CUBE_SIDE_M, LIFTED_M, Layout, Task

_RETURN_STEP = 1.0 * STEP_S
"""How far each joint moves in one step while it returns to its start, in metres or radians."""
_PLACED = 0.003
"""How near its start something must be to count as in place, in metres or radians."""


class GazeboWorld(World):
    """Keeps MuJoCo's drives and kinematics. Gazebo does the physics, and what it measures is stored here."""

    def __init__(self, task: Task, first: Layout) -> None:
        self.cubes: dict[str, Floats] = {}
        super().__init__(task)
        self.drives.hold(np.array(first.joints), np.array(first.base))

    def reset(self, layout: Layout) -> None:
        """No stock system can set a joint's position, so the robot is driven back."""
        self.layout, self.returning = layout, True

    def measure(self, positions: Mapping[str, float]) -> None:
        self._data.qpos[self._joints] = [positions[name] for name in self.task.robot.joints]
        self._data.qpos[self._base] = [positions[name] for name in BASE_JOINTS]
        mujoco.mj_kinematics(self._model, self._data)

    def step(self, count: int = 1) -> None:
        drives, layout = self.drives, self.layout
        if self.returning:
            limit = count * _RETURN_STEP
            drives.hold(
                np.clip(layout.joints, drives.joints - limit, drives.joints + limit),
                np.clip(layout.base, drives.base - limit, drives.base + limit),
            )
        else:
            for _ in range(count):
                drives.step()
        self.time_ns += count * STEP_NS

    @property
    def robot_is_placed(self) -> bool:
        return np.allclose([*self.state.joints, *self.state.base], self.layout.joints + self.layout.base, 0, _PLACED)

    @property
    def cubes_are_placed(self) -> bool:
        places = self.layout.cubes.items()
        return all(math.dist(self.cubes[colour], (x, y, CUBE_RESTING_M)) < _PLACED for colour, (x, y, _) in places)

    @property
    def state(self) -> State:
        return State(self.joint_positions, self._data.qpos[self._base], self.cubes[self.layout.target])

    @property
    def success(self) -> bool:
        """Whether the named cube is lifted, at the hand, and about as wide as the gap between the fingers."""
        cube, gap_m = self.cubes[self.layout.target], 2 * self.joint_positions[-1]
        held = math.dist(cube, self.tool_in_world) < 1.5 * CUBE_SIDE_M and abs(gap_m - CUBE_SIDE_M) < CUBE_SIDE_M / 2
        return bool(held and cube[2] >= CUBE_RESTING_M + LIFTED_M)
