"""What is refused before Gazebo starts. These need no Gazebo, so `make test` runs them."""

import threading

import pytest

from flower_vla_ros.bringup import simulator_arguments
from flower_vla_ros.control.parameters import resolve
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.robots.profile import load_profile
from flower_vla_ros.sim.gazebo.programs import running_gazebo
from flower_vla_ros.sim.ros.node import SimSettings


def launch(**given):
    parameters = resolve({"sim": "gazebo", **given})
    return simulator_arguments(parameters, load_profile(parameters.robot), [])


def test_a_missing_program_is_named_with_its_package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FlowerError, match=r"`gz` command is not on the PATH.*ros-gz"):
        launch()
    (tmp_path / "gz").touch(0o755)
    for prefixes in ("", str(tmp_path)):
        monkeypatch.setenv("AMENT_PREFIX_PATH", prefixes)
        with pytest.raises(FlowerError, match=r"ros_gz_bridge is not on AMENT_PREFIX_PATH.*ros-gz"):
            launch()


def test_gazebo_implies_simulation_time_and_has_one_robot():
    assert resolve({"sim": "gazebo", "robot": "sim_bimanual", "use_sim_time": False}).use_sim_time
    with pytest.raises(FlowerError, match=r"\['sim_bimanual'\], not sim_arm"):
        launch(action_space="eef_delta")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"task": "arm-pick"}, "not sim_arm"), ({"lockstep": True}, "--lockstep"), ({"height": 320}, "4:3, not 320x320")],
)
def test_what_only_mujoco_can_do_is_refused(settings, cause):
    with pytest.raises(FlowerError, match=cause), running_gazebo(SimSettings(**settings), threading.Event()):
        pass
