"""Collects the node's parameters from all their sources, and declares them to ROS."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.context import Context
from rclpy.node import Node
from rclpy.parameter import Parameter

from flower_vla_ros.common.config_files import validate
from flower_vla_ros.control.parameter_files import ParameterFile
from flower_vla_ros.control.parameters import NODE_NAME, Parameters, is_text, resolve


def collect_parameters(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the sources. `arguments` win over their `params_file`, and that wins over `--ros-args`.

    Files are matched by the node's full name. If a file or a default then changes the namespace, the sections for the
    new name are read as well.
    """
    arguments = dict(arguments)
    path = arguments.pop("params_file", None)
    file = ParameterFile(Path(path).expanduser()) if path else None
    namespace = validate(Parameters, {"namespace": arguments.get("namespace", "")}, "parameters").namespace
    name, from_ros = _ros_overrides(namespace)
    names = [name]
    early = from_ros | (file.peek(name) if file else {}) | arguments
    final_namespace = resolve({key: early[key] for key in ("robot", "namespace") if key in early}).namespace
    if final_namespace != namespace:
        name, more = _ros_overrides(final_namespace)
        names.append(name)
        from_ros |= more
    return from_ros | (file.values(*names) if file else {}) | arguments


def _ros_overrides(namespace: str) -> tuple[str, dict[str, Any]]:
    """The node's full name after remapping, and the parameters that `--ros-args` gives a node of that name."""
    probe = Node(
        NODE_NAME,
        namespace=namespace.rstrip("/"),
        automatically_declare_parameters_from_overrides=True,
        start_parameter_services=False,
        enable_rosout=False,
    )
    name, found = probe.get_fully_qualified_name(), probe.get_parameters_by_prefix("")
    probe.destroy_node()
    built_in = ("qos_overrides.", "start_type_description_service")
    return name, {key: parameter.value for key, parameter in found.items() if not key.startswith(built_in)}


def new_node(name: str, parameters: Parameters, context: Context | None = None) -> Node:
    """A node in the parameters' namespace and on their clock."""
    sim_time = Parameter("use_sim_time", value=parameters.use_sim_time)
    return Node(name, context=context, namespace=parameters.namespace.rstrip("/"), parameter_overrides=[sim_time])


def declare_parameters(node: Node, parameters: Parameters) -> None:
    """Makes the values and their descriptions visible to `ros2 param`."""
    for name, field in Parameters.model_fields.items():
        if not node.has_parameter(name):
            value = (getattr(parameters, name) or "") if is_text(name) else getattr(parameters, name)
            # Only a dynamically typed parameter can be read while it is unset.
            descriptor = ParameterDescriptor(
                description=field.description, read_only=True, dynamic_typing=value is None
            )
            node.declare_parameter(name, value, descriptor, ignore_override=True)
