import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from flower_vla_ros import loading
from flower_vla_ros.cli import build_app, options
from flower_vla_ros.common.environment import CONFIG, isolated_environment
from flower_vla_ros.control.parameter_files import ParameterFile
from flower_vla_ros.control.parameters import Parameters, read_settings, resolve
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.ros.fastdds import transport_environment

ROOT = Path(__file__).parents[2]


def test_without_a_robot_the_demonstration_runs_in_a_namespace_of_its_own_and_without_a_clock():
    parameters = resolve({"robot": "", "namespace": ""})
    assert (parameters.robot, parameters.checkpoint, parameters.sim) == ("sim_bimanual", "demo", "mujoco")
    assert (parameters.namespace, parameters.autostart, parameters.use_sim_time) == ("flower_demo", True, False)
    assert resolve({"action_space": "eef_delta"}).robot == "sim_arm"
    assert not resolve({"autostart": "false"}).autostart


def test_with_a_robot_nothing_starts_by_itself():
    parameters = resolve({"robot": "ur5e"})
    assert (parameters.autostart, parameters.checkpoint, parameters.sim, parameters.namespace) == (False, "", "", "")


@pytest.mark.parametrize("text", ["yes", "010", "a: [b, {c}] # d", "x:=y", "拿起红色方块", "$(env HOME)", " 'it' "])
def test_an_instruction_stays_text(text):
    assert resolve(read_settings([f"instruction:={text}"])).instruction == text


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["robot=ur5e"], "not of the form name:=value"),
        (["seed:=1", "seed:=2"], "given twice"),
        (["dryrun:=true"], "dryrun is not a known key"),
        (["dry_run:=maybe"], "dry_run: found 'maybe'"),
        (["mode:=fast"], "mode: found 'fast'"),
        (["namespace:=my robot"], "namespace: found 'my robot'"),
        (["instruction:=" + "a" * 2001], "at most 2000 characters"),
    ],
)
def test_a_wrong_argument_is_named(words, cause):
    with pytest.raises(FlowerError, match=re.escape(cause)):
        resolve(read_settings(words))


def test_a_parameter_file_gives_this_nodes_sections_only(tmp_path):
    path = tmp_path / "lab robot.yaml"
    path.write_text(
        "/**:\n  ros__parameters: {robot: ur5e, seed: 1}\n"
        "camera:\n  ros__parameters: {exposure: 3}\n"
        "lab:\n  flower_vla:\n    ros__parameters: {seed: 2, instruction: no}\n"
    )
    parameters = resolve(ParameterFile(path).values("/lab/flower_vla"))
    assert (parameters.robot, parameters.seed, parameters.instruction) == ("ur5e", 2, "no")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("/camera:\n  ros__parameters: {}", "has no section for this node"),
        ("/right/flower_vla:\n  ros__parameters: {}", "this node, /flower_vla. Its sections are .'/right/flower_vla'"),
        ("/**:\n  ros__parameters: {dry_ran: true}", "dry_ran is not"),
    ],
)
def test_a_parameter_file_that_would_be_ignored_is_refused(tmp_path, text, cause):
    (path := tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(FlowerError, match=f"{path}.*{cause}"):
        ParameterFile(path).values()


def test_the_example_parameter_file_moves_nothing():
    assert resolve(ParameterFile(CONFIG / "policy.yaml").values()).dry_run


def test_each_launch_argument_is_a_parameter_and_each_parameter_is_in_the_manual():
    arguments = json.loads(CliRunner().invoke(build_app(("run",)), ["run", "--list-arguments"]).stdout)
    assert arguments.keys() == {*Parameters.model_fields, "params_file"}
    assert all(arguments.values())
    manual = (ROOT / "docs/node.md").read_text()
    assert [name for name in Parameters.model_fields if f"`{name}`" not in manual] == []


def test_a_users_dds_profile_is_kept_except_in_isolation(monkeypatch):
    for name in ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE"):
        monkeypatch.setenv(name, "")
    monkeypatch.delenv("ROS_LOCALHOST_ONLY", raising=False)
    assert list(transport_environment().values()) == [str(CONFIG / "fastdds.xml")]
    monkeypatch.setenv("ROS_LOCALHOST_ONLY", "1")
    assert list(transport_environment().values()) == [str(CONFIG / "fastdds_localhost.xml")]
    monkeypatch.setenv("FASTRTPS_DEFAULT_PROFILES_FILE", "lab.xml")
    assert transport_environment() == {}
    isolated = isolated_environment()
    assert (isolated["FASTRTPS_DEFAULT_PROFILES_FILE"], isolated["ROS_AUTOMATIC_DISCOVERY_RANGE"]) == ("", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", isolated["ROS_DOMAIN_ID"])
    assert isolated_environment()["ROS_DOMAIN_ID"] != isolated["ROS_DOMAIN_ID"]


class LoadedError(Exception):
    """Carries the keywords that `load_policy` was given."""


def refuse_to_load(checkpoint, **keywords):
    raise LoadedError(keywords)


@pytest.mark.parametrize(
    ("words", "expected"),
    [([], {}), (["--no-fast", "--compile", "--no-kernels"], {"fast": False, "compile": True, "kernels": False})],
)
@pytest.mark.parametrize(
    ("command", "loader"),
    [
        (["run", "--robot", "sim_arm"], "loading"),
        (["check", "--robot", "sim_arm"], "loading"),
        (["eval", "--episodes", "1"], "evaluation.runners"),
        (["serve", "--port", "0"], "serving.warm_up"),
    ],
    ids=["run", "check", "eval", "serve"],
)
def test_the_speed_options_reach_load_policy_only_when_they_are_set(monkeypatch, command, loader, words, expected):
    monkeypatch.setattr(f"flower_vla_ros.{loader}.load_policy", refuse_to_load)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(LoadedError) as loaded:
        CliRunner().invoke(build_app(command[:1]), [*command, "--checkpoint", "demo", *words], catch_exceptions=False)
    (keywords,) = loaded.value.args
    assert {name: keywords[name] for name in keywords.keys() & {"fast", "compile", "kernels"}} == expected


def test_a_launch_argument_sets_a_speed_option_and_an_empty_text_sets_nothing(monkeypatch):
    monkeypatch.setattr(loading, "load_policy", refuse_to_load)
    with pytest.raises(LoadedError) as loaded:
        options.load(resolve(read_settings(["robot:=ur5e", "checkpoint:=demo", "kernels:=true", "device:="])))
    assert loaded.value.args == ({"robot": "ur5e", "kernels": True},)
