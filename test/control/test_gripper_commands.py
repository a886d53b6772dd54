import numpy as np
from support.loop import Loop, column
from support.robots import GRIPPER, IdealRobot, ScriptedPolicy, arm, arm_data, spec_for

GOALS = {"type": "GripperCommand", "topic": "gripper_cmd", "joints": ["finger"], "max_effort": 20}


def openings(values, *, binary=False, goals=False, **gripper):
    """The opening commanded at the end of each step."""
    outputs = arm_data()["outputs"]
    outputs[1] = GOALS if goals else outputs[1]
    profile = arm(grippers={"finger": GRIPPER | {"stroke_s": 0} | gripper}, outputs=outputs)
    spec = spec_for(profile, "eef_delta", chunk_length=len(values), play_steps=len(values))
    spec = spec.model_copy(
        update={"actions": (*spec.actions[:6], spec.actions[6].model_copy(update={"binary": binary}))}
    )
    rows = np.pad(np.array(values)[:, None], ((0, 0), (6, 0)))
    commands = Loop(profile, ScriptedPolicy(spec, rows), mode="sync").start().run(len(values) / 10)
    return (column(commands, "finger")[4::5] / 0.08).round(6).tolist()


def test_a_continuous_gripper_follows_within_its_stroke():
    assert openings([0.5, 1.7, -1, 0.25]) == [0.5, 1, 0, 0.25]


def test_a_binary_gripper_does_not_chatter_at_the_threshold():
    assert openings([0.49, 0.4, 0.52, 0.48, 0.6], binary=True) == [1, 0, 0, 0, 1]
    assert openings([0.49, 0.51], binary=True, hysteresis=0) == [0, 1]


def test_a_gripper_dwells_after_a_change():
    assert openings([0, 1, 1, 1], binary=True, min_dwell_s=0.25) == [0, 0, 1, 1]


def test_a_stroke_takes_its_time():
    assert openings([0, 0, 0], binary=True, stroke_s=0.25) == [0.6, 0.2, 0]


def test_goals_ignore_small_changes_and_reach_the_ends():
    assert openings([0.93, 0.92, 0.97, 0.02, 0.03], goals=True) == [1, 1, 1, 0, 0]


def test_a_binary_gripper_that_is_found_holding_a_wide_object_does_not_open_on_its_way_to_closed():
    profile = arm(grippers={"finger": GRIPPER | {"binary": True, "min_dwell_s": 1}})
    policy = ScriptedPolicy(spec_for(profile, "eef_delta"), [0] * 7)
    fingers = column(Loop(profile, policy, robot=IdealRobot(profile, {"finger": 0.065})).start().run(0.5), "finger")
    assert fingers.max() <= 0.065
    assert fingers[-1] == 0
