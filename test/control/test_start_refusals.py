"""What can be known before a start refuses it."""

import pytest
from support.loop import Loop
from support.robots import ScriptedPolicy, arm, spec_for
from support.serving import client, serving

from flower_vla_ros import FlowerError, load_policy

ARM = arm()
URDF = '<robot><joint name="j0" type="revolute"><limit lower="-1" upper="1" velocity="1"/></joint></robot>'


class Picky(ScriptedPolicy):
    def __init__(self):
        super().__init__(spec_for(ARM, "joint_single"), [0.5] * 8)

    def check_instruction(self, instruction, *, ask_server=False):
        if "zebra" in instruction:
            raise FlowerError("This policy never learned zebra.")


def assert_only_the_zebra_is_refused(policy):
    loop = Loop(ARM, policy)
    loop.supervisor.set_instruction("pick up the zebra")
    with pytest.raises(FlowerError, match="never learned zebra"):
        loop.start()
    assert "zebra" in loop.status
    assert (loop.run(0.2), loop.requests) == ([], [])
    loop.supervisor.set_instruction("pick up the cube")
    assert loop.start().run(0.1)


def test_an_instruction_that_the_policy_cannot_read_fails_the_start():
    assert_only_the_zebra_is_refused(Picky())


def test_a_server_is_asked_about_the_instruction():
    with serving(Picky()) as url, client(url) as remote:
        assert_only_the_zebra_is_refused(remote)


def test_the_bundled_policy_checks_words_and_length():
    policy = load_policy("demo", device="cpu", fast=False)
    policy.check_instruction("pick up the red cube")
    for instruction, message in (("pick up the zebra", "never learned"), ("red " * 200, "Shorten")):
        with pytest.raises(FlowerError, match=message):
            policy.check_instruction(instruction)


@pytest.mark.parametrize("faulty", [URDF[:40], URDF.replace('"-1"', '"3"')], ids=["unreadable", "no range"])
def test_a_faulty_description_stops_a_robot_whose_profile_has_limits_too(faulty):
    loop = Loop(ARM, Picky()).start()
    loop.run(0.1)
    loop.supervisor.set_urdf(faulty)
    loop.supervisor.set_urdf('<robot name="camera"/>')
    loop.run(0.1)
    assert loop.supervisor.cause.code.value == "description_unusable"
    with pytest.raises(FlowerError, match=r"not a valid URDF|no range"):
        loop.start()
    loop.supervisor.set_urdf(URDF)
    assert loop.start().run(0.1)
