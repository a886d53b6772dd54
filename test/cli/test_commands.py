"""The commands that users type, each in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from std_msgs.msg import Bool, String
from support.processes import module, started

from flower_vla_ros.cli import SUBCOMMANDS
from flower_vla_ros.ros.runtime import LATCHED

LAUNCH_FILE = Path(__file__).parents[2] / "launch/policy.launch.py"
needs_ros2 = pytest.mark.skipif(
    not shutil.which("ros2"), reason="ros2 is not on the PATH: no package registry has ros2 launch"
)


def flower_vla(*arguments, python=(), **options):
    command = [sys.executable, *python, "-m", "flower_vla_ros", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def test_help_lists_every_command_and_imports_nothing_heavy():
    result = flower_vla("--help", python=["-X", "importtime"])
    assert all(f"\n  {name} " in result.stdout for name in SUBCOMMANDS)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "rclpy", "mujoco", "scipy", "cv2"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["robot:=ur5"], "ur5e"),
        (["--robot", "so101", "--checkpoint", "./missing"], "missing does not exist"),
        (["--robot", "so101", "--checkpoint", "http://127.0.0.1:8421"], "ws://host:port"),
        (["params_file:=missing.yaml"], "Cannot read missing.yaml"),
        (["--robot", "so101", "--sim", "mujoco"], "not so101"),
    ],
)
def test_a_wrong_setting_ends_with_its_cause_and_no_traceback(arguments, cause):
    result = flower_vla("run", *arguments)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert cause in result.stderr


def test_check_takes_the_nodes_parameters_and_suggests_no_topic_of_its_own(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("/**:\n  ros__parameters: {robot: sim_arm, checkpoint: demo}")
    result = flower_vla("check", f"params_file:={path}", "--seconds=0.1", "--json", "--ros-args", "-r", "__ns:=/nobody")
    findings = {finding["subject"]: finding["fault"] for finding in json.loads(result.stdout)["findings"]}
    assert "_check" not in findings["/nobody/joint_states"]


def test_a_command_that_has_no_use_for_ros_arguments_refuses_them():
    result = flower_vla("eval", "--ros-args", "-p", "seed:=1")
    assert (result.returncode, "--ros-args" in result.stderr) == (2, True)


def test_the_packages_log_is_printed_once_on_stderr():
    code = (
        "import logging; from flower_vla_ros import cli; logging.basicConfig()\n"
        "cli.build_app = lambda _: lambda *_, **__: logging.getLogger('flower_vla_ros.models').info('On the CPU.')\n"
        "cli.main()"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr) == ("", "INFO: On the CPU.\n")


def test_the_demo_lifts_a_cube_and_draws_it(tmp_path):
    result = flower_vla("demo", "--episodes", "1", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["successes"] == 1
    with Image.open(tmp_path / "demo.gif") as gif:
        assert gif.n_frames > 10


def test_launch_arguments_win_over_ros_arguments_and_the_parameter_file(graph, tmp_path):
    (path := tmp_path / "a file.yaml").write_text("/**:\n  ros__parameters: {robot: sim_arm, instruction: file}")
    settings = [f"params_file:={path}", "instruction:=on: [it]"]
    ros = ["--ros-args", "-r", f"__ns:={graph.namespace}", "-p", "dry_run:=true", "-p", "instruction:=ros"]
    heard = graph.listen(String, "flower_vla/active_instruction", LATCHED)
    with module("flower_vla_ros", "run", *settings, *ros):
        graph.wait_for_status("This is a dry run")
        graph.wait_for(lambda: [message.data for message in heard] == ["on: [it]"])


@needs_ros2
def test_ros2_launch_runs_the_demonstration_and_ends_with_its_children(graph):
    success = graph.listen(Bool, "sim/success", LATCHED)
    with started("ros2", "launch", "flower_vla_ros", "policy.launch.py", f"namespace:={graph.namespace}") as launch:
        graph.wait_for(lambda: any(message.data for message in success))
        os.killpg(launch.pid, signal.SIGINT)
        graph.wait_for_status("The node has shut down")
        assert launch.wait(30) == 0
        graph.wait_for(lambda: not graph.node.count_publishers(f"{graph.namespace}/joint_states"))


def including_ours(folder, *other_actions):
    """A launch file that has `other_actions`, given as source code, and includes ours."""
    (path := folder / "lab.launch.py").write_text(
        "from launch import LaunchDescription, actions, event_handlers, launch_description_sources as sources\n"
        "def generate_launch_description():\n"
        f"    ours = actions.IncludeLaunchDescription(sources.PythonLaunchDescriptionSource({str(LAUNCH_FILE)!r}))\n"
        f"    return LaunchDescription([{', '.join([*other_actions, 'ours'])}])"
    )
    return path


@needs_ros2
def test_ros2_launch_refuses_a_mistyped_argument_but_not_those_of_a_file_that_includes_it(graph, tmp_path):
    ours, theirs = LAUNCH_FILE, including_ours(tmp_path)
    for file, cause in ((ours, "dryrun is not a known key"), (theirs, "robot is 'nowhere'")):
        command = ["ros2", "launch", file, "robot:=nowhere", "dryrun:=true"]
        assert cause in subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@needs_ros2
def test_a_launch_file_that_includes_ours_outlives_the_node(graph, tmp_path):
    later = "actions.TimerAction(period=1.0, actions=[actions.LogInfo(msg='still running')])"
    theirs = including_ours(tmp_path, f"actions.RegisterEventHandler(event_handlers.OnProcessExit(on_exit=[{later}]))")
    launch = subprocess.run(["ros2", "launch", theirs, "robot:=nowhere"], capture_output=True, text=True, timeout=120)
    assert "still running" in launch.stdout
