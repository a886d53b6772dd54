"""The Isaac Sim profile against a stand-in that keeps to the bridge's documented topics and clock."""

import numpy as np
import pytest
from rclpy.time import Time
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image, JointState
from support.controllers import Isaac
from support.robots import ScriptedPolicy, spec_for
from support.ros import image_message, patient, running_node

from flower_vla_ros.robots.command_topics import stamp_ns
from flower_vla_ros.robots.profile import load_profile

HOME = {f"panda_joint{n}": at for n, at in enumerate((0.0, -0.57, 0.0, -2.81, 0.0, 3.04, 0.74), 1)}
HOME |= {"panda_finger_joint1": 0.04, "panda_finger_joint2": 0.04}
GOAL = [0.9, -0.5, 0.1, -2.7, 0.1, 3.0, 0.7]
FRAME_NS = 16_666_667


class IsaacSim:
    """Publishes once a frame while it plays. Its time keeps rising when the scene is stopped and played again."""

    def __init__(self, graph):
        self.positions, self.commands, self.now_ns, self.playing = dict(HOME), [], 0, True
        kinds = {"/clock": Clock, "joint_states": JointState, "rgb": Image, "wrist/rgb": Image}
        self._publishers = {topic: graph.node.create_publisher(kind, topic, 10) for topic, kind in kinds.items()}
        graph.node.create_subscription(JointState, "joint_command", self._obey, 10)
        graph.node.create_timer(0.01, self._step)

    def _obey(self, message):
        self.commands.append(message)
        targets = Isaac(list(HOME)).take(message, self.now_ns)
        if self.playing:
            self.positions = targets

    def _step(self):
        if self.playing:
            self.now_ns += FRAME_NS
            stamp = Time(nanoseconds=self.now_ns).to_msg()
            joints = JointState(name=list(self.positions), position=list(self.positions.values()))
            # Like a rendered picture, it changes only when the arm moves.
            image = image_message(np.full((8, 8, 3), 128 + round(1e3 * sum(joints.position)) % 100, np.uint8))
            joints.header.stamp = image.header.stamp = stamp
            for topic, publisher in self._publishers.items():
                publisher.publish({"/clock": Clock(clock=stamp), "joint_states": joints}.get(topic, image))


@pytest.fixture
def panda():
    profile = patient(load_profile("isaac_franka"))
    return profile, ScriptedPolicy(spec_for(profile, "joint_single", chunk_length=40), [*GOAL, 0.0])


def test_it_follows_the_simulators_clock_over_a_pause_and_a_scene_reset(graph, panda):
    sim = IsaacSim(graph)
    with running_node(graph, *panda, use_sim_time=True):
        graph.start()
        graph.wait_for(lambda: list(sim.positions.values()) == pytest.approx([*GOAL, 0, 0], abs=1e-4))
        assert 0 < stamp_ns(sim.commands[-1]) <= sim.now_ns

        sim.playing = False
        graph.wait_for(lambda: (count := len(sim.commands), graph.spin_for(0.2)) and count == len(sim.commands))
        assert graph.status.startswith("policy")

        sim.positions, sim.playing, reset_at = dict(HOME), True, len(sim.commands)
        graph.wait_for(lambda: len(sim.commands) > reset_at + 15)
    shoulder = [command.position[0] for command in sim.commands[reset_at:]]
    assert max(shoulder) < 0.6, "It went on from where the arm was before the reset."
    assert shoulder[0] < 0.01 < shoulder[-1]


def test_a_forgotten_use_sim_time_is_named(graph, panda):
    IsaacSim(graph)
    with running_node(graph, *panda):
        graph.wait_for_status("use_sim_time:=true")
        assert not graph.call("start").success
