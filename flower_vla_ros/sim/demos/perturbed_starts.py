"""Puts the robot where a learnt policy's mistakes would, so that the expert's recoveries can be recorded.

A mishap begins an episode, and never comes in the middle of one: there, the commands after the push would become
the labels of the frames before it, from which nothing could foresee them.
"""

from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from flower_vla_ros.sim.demos.expert import Expert
from flower_vla_ros.sim.mujoco.kinematics import Kinematics
from flower_vla_ros.sim.mujoco.world import World
from flower_vla_ros.sim.tasks import CAMERA_FOV_RAD, FINGER_TRAVEL_M, TABLE_HEIGHT_M

_WRONG_CUBE_SHARE = 0.2
_FAILED_GRASP_SHARE = 0.2


class Mishaps:
    def __init__(self, world: World) -> None:
        self._world, self._expert, self._kinematics = world, Expert(world.task), Kinematics(world.task.robot)

    def cause(self, random: np.random.Generator) -> None:
        """Moves the robot into a mistake, right after a reset.

        It ends up at rest, touching nothing, and with the named cube in view.
        """
        world, task = self._world, self._world.task
        start, arm = world.state, task.robot.picking
        if random.random() < _WRONG_CUBE_SHARE:
            others = [place for colour, place in world.layout.cubes.items() if colour != world.layout.target]
            start = replace(start, cube=np.append(others[random.integers(len(others))][:2], start.cube[2]))
        way = [
            state for state, _ in takewhile(lambda step: not step[1].holding, islice(self._expert.rehearse(start), 60))
        ]
        failed_grasp = random.random() < _FAILED_GRASP_SHARE
        for _ in range(20):
            # Mostly late on the way, where a small error decides the outcome.
            state = way[-1 if failed_grasp else int(len(way) * random.random() ** 0.6)]
            size = random.uniform(0.3, 1.0)
            push = size * random.normal(0, [0.04, 0.04, 0.025, 0.07, 0.07, 0.1])
            push[2] += failed_grasp * random.uniform(0, 0.13)
            goal = self._kinematics.pose(state.joints[arm]).moved(push)
            goal.position[2] = max(goal.position[2], TABLE_HEIGHT_M - task.base_height_m + 0.018)
            joints = state.joints.copy()
            joints[arm] = self._kinematics.reach(joints[arm], goal, 4)
            joints += size * random.normal(0, 0.025, len(joints)) * task.robot.turning
            joints[-1] = max(random.uniform(-0.03, FINGER_TRAVEL_M), 0) if failed_grasp else joints[-1]
            base = state.base.copy()
            if task.robot.mobile and not failed_grasp and random.random() < 0.5:
                base += size * random.normal(0, [0.04, 0.04, 0.1])
            world.place(joints, base)
            if not world.touching and any(world.render_with_mask(role, 64, 64)[1].any() for role in CAMERA_FOV_RAD):
                return
        world.reset(world.layout)
