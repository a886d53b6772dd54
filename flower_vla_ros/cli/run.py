"""`flower-vla run`."""

import json
from typing import Annotated, Any

from typer import Option

from flower_vla_ros.cli import options, ros_arguments
from flower_vla_ros.control.parameters import Parameters

_NAMES = tuple(dict.fromkeys(["robot", "checkpoint", "instruction", *options.MODEL_OPTIONS, *Parameters.model_fields]))


@options.with_parameters(*_NAMES)
def command(
    params_file: options.ParamsFile = None,
    settings: options.Settings = None,
    list_arguments: Annotated[bool, Option(hidden=True, help="Print the launch file's arguments as JSON.")] = False,
    **parameters: Any,
) -> None:
    """Run the policy node.

    Without a robot, the bundled policy drives the bundled simulator. Without a checkpoint, the node passes teleop
    commands through. --ros-args may follow the options.
    """
    if list_arguments:
        described = {name: Parameters.model_fields[name].description for name in _NAMES}
        print(json.dumps(described | {"params_file": options.PARAMS_FILE_HELP}))
        return
    given = options.node_arguments(settings, params_file=params_file, **parameters)

    from flower_vla_ros.bringup import run_node

    run_node(given, options.load, ros_arguments())
