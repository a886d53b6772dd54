"""The manual's Python examples run, its command lines parse, and its links lead somewhere."""

import re
import shlex
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

import flower_vla_ros
from flower_vla_ros.cli import build_app
from flower_vla_ros.control.parameters import Parameters, read_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = re.compile(r"(?<![\w-])flower-vla +(?=\S)")


def tokens(page):
    """Blocks, each followed by its inline parts."""
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def each(find):
    """One case for everything that `find` yields from a page's tokens."""
    cases = [(page, found) for page in PAGES for found in dict.fromkeys(find(tokens(page)))]
    assert cases
    names = [f"{page.name}: {found!s:.60}" for page, found in cases]
    return pytest.mark.parametrize(("page", "found"), cases, ids=names)


def examples(parts):
    return (token.content for token in parts if token.type == "fence" and token.info == "python")


def command_lines(parts):
    """The words after `flower-vla`, and whether they stand in a block, where a command must be whole."""
    for token in parts:
        if token.type == "code_inline" or (token.type == "fence" and token.info != "text"):
            for line in token.content.replace("\\\n", " ").splitlines():
                for rest in PROGRAM.split(line)[1:]:
                    words = shlex.split(rest, comments=True)
                    ends = [index for index, word in enumerate(words) if word in ("&", "&&", "|", ">", "--ros-args")]
                    yield tuple(words[: min(ends, default=None)]), token.type == "fence"


def links(parts):
    targets = (token.attrGet("href") or token.attrGet("src") for token in parts)
    return (target for target in targets if target and not urlsplit(target).scheme)


def anchors(page):
    """As GitHub makes them."""
    parts, names = tokens(page), []
    for opening, heading in pairwise(parts):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            names.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    return {name + (f"-{n}" if n else "") for name in names for n in range(names.count(name))}


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """A small checkpoint for each owner's hub ids."""
    from flower_vla_ros.models.flower import random_weights as flower
    from flower_vla_ros.models.openvla import random_weights as openvla

    families = {"mbreuss": flower, "openvla": openvla}
    return {
        owner: family.write_generated_checkpoint(tmp_path_factory.mktemp(owner), small=True)
        for owner, family in families.items()
    }


@each(examples)
def test_a_python_example_runs(page, found, generated, monkeypatch):
    load_policy = flower_vla_ros.load_policy

    def load_offline(name, **options):
        if name == "demo":
            return load_policy(name, **options)
        return load_policy(generated[name.partition("/")[0]], preset=name, **options)

    monkeypatch.setattr(flower_vla_ros, "load_policy", load_offline)
    names = dict(zip(("rgb", "rgb2"), np.random.default_rng(0).integers(0, 256, (2, 48, 64, 3), np.uint8), strict=True))
    exec(compile(found, page.name, "exec"), names)
    spec = names["policy"].spec
    assert names["chunk"].actions.shape == (spec.chunk_length, len(spec.actions))


@each(command_lines)
def test_a_command_line_parses(page, found):
    (name, *arguments), whole = found
    group = get_command(build_app())
    assert name in (*group.commands, "--help")
    if name == "--help" or "--help" in arguments:
        return
    command = group.commands[name]
    if not whole:
        for parameter in command.params:
            parameter.required = False
    given = command.make_context(name, arguments).params
    assert read_settings(given.get("settings") or ()).keys() <= {*Parameters.model_fields, "params_file"}


@each(links)
def test_a_link_leads_somewhere(page, found):
    path, _, anchor = unquote(found).partition("#")
    target = page.parent / path if path else page
    assert target.exists()
    assert not anchor or anchor in anchors(target)
