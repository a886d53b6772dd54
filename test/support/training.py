"""Reads recordings and runs `finetune` and `replay` in the test's own process."""

import json

from support.robots import spec_for
from typer.testing import CliRunner

from flower_vla_ros.cli import build_app
from flower_vla_ros.data.open import open_recording
from flower_vla_ros.data.samples import Sampler, check_excludes
from flower_vla_ros.data.selection import Selection
from flower_vla_ros.robots.action_map import ActionMap


def read_samples(path, profile, space, spec=None, **selection):
    """The samples, and the tally."""
    selection = Selection(**selection)
    sampler = Sampler(ActionMap(profile, spec_for(profile, space, **spec or {})), selection)
    with open_recording(path, profile, selection.namespace) as recording:
        samples = list(sampler.samples(recording))
    sampler.check_complete(path)
    check_excludes(selection, [sampler.tally])
    return samples, sampler.tally


def save_profile(folder, profile):
    path = folder / f"{profile.name}.yaml"
    path.write_text(profile.model_dump_json(exclude_defaults=True))
    return path


def words(*arguments, **options):
    """A command line. An option that is True is a flag, and a list repeats it."""
    line = [str(argument) for argument in arguments]
    for name, value in options.items():
        flag = "--" + name.strip("_").replace("_", "-")
        for one in value if isinstance(value, list) else [value]:
            line += [] if one is None else [flag] if one is True else [flag, str(one)]
    return line


def run(subcommand, *arguments, **options):
    """Its report. A FlowerError is raised as it is."""
    line = words(subcommand, *arguments, json=True, **options)
    result = CliRunner().invoke(build_app((subcommand,)), line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def finetune(*data, **options):
    """Two small steps of the tiny model, unless told otherwise."""
    usual = {"size": None if "from_" in options else "tiny", "steps": 2, "batch_size": 4, "device": "cpu"}
    return run("finetune", *data, **usual | options)
