"""Parameter and statistics files as people save and type them."""

import pytest

from flower_vla_ros import FlowerError
from flower_vla_ros.common.config_files import validate
from flower_vla_ros.common.environment import CONFIG
from flower_vla_ros.control.parameter_files import ParameterFile
from flower_vla_ros.control.parameters import resolve
from flower_vla_ros.models.statistics import Statistics, read_statistics

CLEAN = (CONFIG / "policy.yaml").read_text()
INSTRUCTION = "pick up the red cube"


def read(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "mes paramètres.yaml"
    path.write_bytes(text.encode(encoding))
    return resolve(ParameterFile(path).values())


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("\n", "\r\n", "utf-8-sig"),
        ("\n", "\r\n", "utf-16"),
        ("30.0", "30", "utf-8"),
        ("30.0", "3000e-2", "utf-8"),
        ("true", "Yes", "utf-8"),
        ("true", "true\n    preset:\n    stats: NULL\n---", "utf-8"),
    ],
)
def test_it_reads_like_a_clean_one(tmp_path, old, new, encoding):
    assert read(tmp_path, CLEAN.replace(old, new), encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    "typed", ["拿起红色方块", "возьми куб", "ارفع المكعب", "no", "007", "1e-3", "12:30", "'a: [b] #1'"]
)
def test_an_instruction_is_what_was_typed(tmp_path, typed):
    assert read(tmp_path, CLEAN.replace(INSTRUCTION, typed)).instruction == typed.strip("'")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (INSTRUCTION, "first: lift it", r"line \d+: .*quote any text"),
        (INSTRUCTION, "!careful lift it", "!careful would be dropped.*quote any text"),
        (INSTRUCTION, "[red, cube]", "instruction: found a list"),
        ("dry_run: true", "dry_run:", "dry_run has no value"),
        ("dry_run: true", "compile:", "compile has no value"),
        ("    dry_run", "---\n    dry_run", "2 documents"),
        ("autostart", "dry_run", "'dry_run' appears twice"),
        ("    dry_run", "  dry_run", "'dry_run' would be ignored"),
        ("    dry_run", "dry_run", "'dry_run' would be ignored"),
        ("    dry_run", "\xa0\xa0\xa0\xa0dry_run", r"xa0dry_run' would be ignored"),
    ],
)
def test_what_would_be_misread_is_named(tmp_path, old, new, message):
    with pytest.raises(FlowerError, match=rf"paramètres\.yaml.*{message}"):
        read(tmp_path, CLEAN.replace(old, new))


def statistics(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "my stats.json"
    path.write_bytes(text.encode(encoding))
    _, data, _ = read_statistics(str(path))
    return validate(Statistics, data["action"], path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_statistics_read_however_they_were_saved(tmp_path, encoding):
    found = statistics(tmp_path, '{"action": {\r\n"q01": [-1e-3, 0],\r\n"q99": ["0.5", 10]}}\r\n', encoding)
    assert (found.low, found.high) == ((-0.001, 0.0), (0.5, 10.0))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ('"q01": [0], "q99": [1], "q01": [-1]', "'q01' appears twice"),
        ('"q01": [NaN], "q99": [1]', "q01.0: found nan"),
        ('"q01": [0], "q99": [0,5]', "one entry for each dimension"),
        ('"q01": [0], "q99": [1],', "line 1 column"),
    ],
)
def test_faulty_statistics_are_named_with_the_cause(tmp_path, entries, message):
    with pytest.raises(FlowerError, match=rf"my stats\.json.*{message}"):
        statistics(tmp_path, f'{{"action": {{{entries}}}}}')
