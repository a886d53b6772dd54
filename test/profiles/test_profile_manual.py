"""The manual's pages on profiles agree with the product."""

import re
from pathlib import Path

import pytest
from support.controllers import description

from flower_vla_ros.common.config_files import read_yaml, validate
from flower_vla_ros.robots.profile import Profile, load_profile, shipped_profiles
from flower_vla_ros.robots.robot_model import RobotModel

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text(encoding="utf-8") for name in ("profiles", "robots", "isaac")}
EXAMPLES = [text for page in PAGES.values() for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)]


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda text: text.partition("\n")[0])
def test_an_example_makes_a_profile_that_can_move(tmp_path, example):
    """It changes the shipped profile that its first line names, or else the whole one that comes first."""
    (tmp_path / "whole.yaml").write_text(EXAMPLES[0])
    (tmp_path / "part.yaml").write_text(example)
    named = re.match(r"# (\w+)\n", example)
    base = load_profile(named[1] if named else tmp_path / "whole.yaml").model_dump()
    profile = validate(Profile, merged(base, read_yaml(tmp_path / "part.yaml")), "the example")
    for channels in profile.actions.values():
        assert RobotModel(profile, list(filter(None, channels)), description(profile)).limits


def test_the_reference_has_every_key():
    schema = Profile.model_json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    assert {key for key in keys if f"`{key}`" not in PAGES["profiles"]} == set()


def test_every_shipped_profile_is_listed():
    assert [name for name in shipped_profiles() if f"`{name}`" not in PAGES["robots"]] == []
