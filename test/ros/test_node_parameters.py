"""Which parameters reach the node, and what it logs."""

import logging

import pytest
import yaml
from rcl_interfaces.msg import Log
from rclpy.node import Node
from support.robots import ScriptedPolicy, arm, spec_for
from support.ros import running_node

from flower_vla_ros.control.parameter_files import ParameterFile
from flower_vla_ros.ros.parameters import collect_parameters
from flower_vla_ros.ros.runtime import ros_context

SECTIONS = [
    ["/**"],
    ["flower_vla"],
    ["/flower_vla"],
    ["/*"],
    ["/*/flower_vla"],
    ["/**/flower_vla"],
    ["/left/*"],
    ["/left/**"],
    ["left", "flower_vla"],
    ["/right", "flower_vla"],
    ["/lab", "left", "flower_vla"],
    ["/**", "left", "flower_vla"],
    ["/left/flower"],
]


def write(path, sections):
    path.write_text(yaml.safe_dump({name: {"ros__parameters": v} for name, v in sections.items()}, sort_keys=False))
    return path


def by_rclpy(path, namespace):
    node = Node(
        "flower_vla",
        namespace=namespace,
        cli_args=["--ros-args", "--params-file", str(path)],
        automatically_declare_parameters_from_overrides=True,
        start_parameter_services=False,
    )
    values = {name: found.value for name, found in node.get_parameters_by_prefix("").items()}
    node.destroy_node()
    return {name: value for name, value in values.items() if name.startswith(("section", "winner"))}


@pytest.mark.parametrize("namespace", ["", "/left", "/lab/left"])
def test_sections_are_matched_and_ordered_as_rclpy_does(graph, tmp_path, namespace):
    tree = {}
    for index, keys in enumerate(SECTIONS):
        branch = tree
        for key in keys:
            branch = branch.setdefault(key, {})
        branch["ros__parameters"] = {f"section_{index}": "matched", "winner": f"section {index}"}
    (path := tmp_path / "lab.yaml").write_text(yaml.safe_dump(tree, sort_keys=False))
    expected = by_rclpy(path, namespace)
    assert 3 < len(expected) < len(SECTIONS)
    assert ParameterFile(path).peek(f"{namespace}/flower_vla") == expected


@pytest.mark.parametrize("namespace_from", ["argument", "remapping", "file"])
@pytest.mark.parametrize("file_from", ["params_file", "--ros-args"])
def test_a_node_takes_the_section_of_its_own_namespace_only(tmp_path, namespace_from, file_from):
    sections = {
        "/**": {"robot": "ur5e"} | ({"namespace": "left"} if namespace_from == "file" else {}),
        "/left/flower_vla": {"instruction": "left job"},
        "/right/flower_vla": {"instruction": "right job", "autostart": True},
    }
    path = write(tmp_path / "lab.yaml", sections)
    arguments = {"namespace": "left"} if namespace_from == "argument" else {}
    ros = ["-r", "__ns:=/left"] if namespace_from == "remapping" else []
    if file_from == "params_file":
        arguments["params_file"] = path
    else:
        ros += ["--params-file", str(path)]
    with ros_context(["--ros-args", *ros]):
        given = collect_parameters(arguments)
    assert (given["robot"], given["instruction"], "autostart" in given) == ("ur5e", "left job", False)


def test_an_unset_flag_can_be_read_and_the_packages_log_goes_to_rosout(graph):
    log, policy = graph.listen(Log, "/rosout"), ScriptedPolicy(spec_for(arm(), "joint_single"), [0] * 8)
    with running_node(graph, arm(), policy, fast=False) as running:
        assert [running.node.get_parameter(name).value for name in ("fast", "compile", "device")] == [False, None, ""]

        def heard():
            logging.getLogger("flower_vla_ros.models").info("On the CPU.")
            logging.getLogger("flower_vla_ros.models").warning("Not compiled.")
            return {(20, "On the CPU."), (30, "Not compiled.")} <= {(line.level, line.msg) for line in log}

        graph.wait_for(heard)
