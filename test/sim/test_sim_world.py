import ctypes.util
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.robots.urdf import Chain, parse_joints
from flower_vla_ros.sim.mujoco import rendering
from flower_vla_ros.sim.mujoco.controllers import COMMAND_TIMEOUT_S
from flower_vla_ros.sim.mujoco.world import World
from flower_vla_ros.sim.tasks import CUBE_COLOURS, CUBE_SPACING_M, TASKS, draw_layout, episode_random


@pytest.fixture(scope="module")
def worlds():
    return {name: World(task) for name, task in TASKS.items()}


def fresh(world, episode=0):
    world.reset(draw_layout(world.task, episode_random(0, episode)))
    return world


@pytest.fixture(params=TASKS)
def world(request, worlds):
    return fresh(worlds[request.param])


@pytest.fixture
def arm(worlds):
    return fresh(worlds["arm-pick"])


def test_the_urdf_gives_every_limit_and_inertia_and_the_tool_pose(world):
    robot = world.task.robot
    joints = parse_joints(robot.urdf.read_bytes(), robot.urdf)
    links = {link.get("name"): link for link in ElementTree.parse(robot.urdf).findall("link")}
    for name in robot.joints:
        assert None not in (joints[name].lower, joints[name].upper, joints[name].velocity)
        assert links[joints[name].child].find("inertial") is not None
    expected = Chain(joints, "base_link", robot.arms[-1].tool).pose(
        dict(zip(robot.joints, world.joint_positions, strict=True))
    )
    assert world.tool_pose.position == pytest.approx(expected.position, abs=1e-9)
    assert abs(world.tool_pose.quaternion @ expected.orientation.as_quat()) == pytest.approx(1)


def test_the_profile_describes_the_robot(world):
    profile = load_profile(world.task.robot.profile)
    assert sorted(profile.measured_joints) == sorted(world.task.robot.joints)
    assert tuple(profile.actions) == world.task.robot.action_spaces
    assert {output.controller_timeout_s for output in profile.outputs} == {None, COMMAND_TIMEOUT_S}


def test_the_same_layout_and_commands_give_the_same_motion_whatever_came_before(world):
    def run():
        fresh(world)
        world.drives.command({world.task.robot.joints[-3]: 0.5, "base.forward": 0.3, "base.yaw": 0.2}, 0.2)
        world.step(20)
        return world.joint_positions, world.state.base, world.state.cube, world.render("wrist", 64, 64)

    first = run()
    fresh(world, 1).step(7)
    for ours, theirs in zip(first, run(), strict=True):
        assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_layouts_vary_and_collection_never_repeats_one_of_evaluation(task):
    layouts = [
        draw_layout(task, episode_random(seed, episode, purpose))
        for purpose in ("evaluation", "collection")
        for seed in range(5)
        for episode in range(10)
    ]
    assert len({layout.cubes["red"] for layout in layouts}) == len(layouts)
    assert len({layout.instruction for layout in layouts}) > 12
    for layout in layouts:
        red, green, blue = (np.array(place[:2]) for place in layout.cubes.values())
        assert min(map(np.linalg.norm, (red - green, green - blue, blue - red))) >= CUBE_SPACING_M
        assert layout.target in layout.instruction
        assert layout.target not in layout.wrong_instruction


def test_the_mask_covers_the_named_cube_which_the_primary_camera_always_sees_at_first(world):
    for episode in range(20):
        pixels, mask = fresh(world, episode).render_with_mask("primary", 64, 64)
        assert np.count_nonzero(mask) >= 8
        colour = pixels[mask > 0].mean(axis=0)
        assert colour.argmax() == np.argmax(CUBE_COLOURS[world.layout.target])
        assert colour.max() > 1.5 * colour.min()


def test_every_image_size_shows_the_same_view(world):
    large = world.render("primary", 640, 448).reshape(64, 7, 64, 10, 3).mean(axis=(1, 3))
    assert np.abs(large - world.render("primary", 64, 64)).mean() < 2


def test_a_photograph_keeps_its_moment(arm):
    before, photograph = arm.render("wrist", 64, 64), arm.photograph("wrist", 64, 64)
    arm.drives.command({"joint1": 0.4}, 0.2)
    arm.step(20)
    assert np.array_equal(photograph(), before)
    assert not np.array_equal(arm.render("wrist", 64, 64), before)


def test_a_trajectory_is_followed_in_time_and_then_held(arm):
    start = arm.joint_positions[0]
    arm.drives.follow(["joint1"], [0.4, 0.8], [[start + 0.2], [start - 0.2]])
    arm.drives.follow(["gripper"], [0.1], [[0.0]])
    for expected in (0.1, 0.2, 0.0, -0.2, -0.2):
        arm.step(20)
        assert arm.joint_positions[0] - start == pytest.approx(expected, abs=0.01)
    assert arm.joint_positions[-1] == pytest.approx(0, abs=0.001)


def test_joints_keep_to_the_limits_of_the_urdf(arm):
    start = arm.joint_positions[6]
    arm.drives.follow(["joint7"], [0.0], [[100.0]])
    arm.step(50)
    assert arm.joint_positions[6] - start == pytest.approx(2.0 * 0.5, abs=0.03)
    arm.step(150)
    assert arm.joint_positions[6] == pytest.approx(2.6, abs=0.01)


def test_a_twist_moves_the_tool_until_it_times_out(arm):
    start, twist = arm.tool_pose, np.array([0.1, -0.2, 0.1, 0.0, 0.2, 0.3])
    arm.drives.move_tool(twist)
    arm.step(100)
    assert start.motion_to(arm.tool_pose) == pytest.approx(twist * COMMAND_TIMEOUT_S, abs=0.001)


def test_the_tool_reaches_a_pose(arm):
    goal = arm.tool_pose.moved(np.array([0.1, 0.15, -0.05, 0.2, 0.0, 0.4]))
    arm.drives.reach(goal.position, goal.quaternion)
    arm.step(100)
    assert arm.tool_pose.motion_to(goal) == pytest.approx(np.zeros(6), abs=0.002)


def test_the_base_drives_where_it_faces_until_it_times_out(worlds):
    world = worlds["bimanual-pick"]
    world.reset(replace(world.layout, base=(-1.0, 0.0, np.pi / 2)))
    world.drives.drive(0.4, 0.0)
    world.step(100)
    assert world.state.base == pytest.approx([-1.0, 0.4 * COMMAND_TIMEOUT_S, np.pi / 2], abs=0.002)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (lambda drives: drives.follow(["joint1", "elbow"], [0.1], [[1, 1]]), "elbow"),
        (lambda drives: drives.follow(["joint1", "joint2"], [0.1], [[1, np.nan]]), "NaN"),
        (lambda drives: drives.follow(["joint1"], [0.2, 0.1], [[1], [1]]), "rising"),
        (lambda drives: drives.follow(["joint1"], [1e9], [[1]]), "60 s"),
        (lambda drives: drives.move_tool([np.inf, 0, 0, 0, 0, 0]), "infinity"),
        (lambda drives: drives.reach([0.4, 0, 0.3], [0, 0, 0, 0]), "unit quaternion"),
    ],
)
def test_a_bad_command_is_refused_and_moves_nothing(arm, command, complaint):
    start = arm.joint_positions
    with pytest.raises(FlowerError, match=complaint):
        command(arm.drives)
    arm.step(20)
    assert arm.joint_positions == pytest.approx(start, abs=1e-4)


def test_without_opengl_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    with pytest.raises(FlowerError, match="apt install libegl1"):
        rendering._gl_context.__wrapped__()
