import pytest
import yaml
from support.robots import GRIPPER, JOINT, JOINTS, POSE_OUTPUT, TWIST_OUTPUT, arm, arm_data

from flower_vla_ros import FlowerError
from flower_vla_ros.common.config_files import MAX_DOCUMENT_BYTES
from flower_vla_ros.robots.profile import load_profile

CLEAN = yaml.safe_dump(arm_data(command_rate_hz=100.0))
OUTPUTS = arm_data()["outputs"]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("100.0", "100").encode(),
        CLEAN.replace("100.0", "1e2").encode(),
        CLEAN.replace("100.0", "0100").encode(),
        CLEAN.replace("j1: *id001", "j1: {<<: *id001, min: -2}").encode(),
        f"---\n# Größe 尺寸\n{CLEAN}\n\n".encode(),
        CLEAN.replace("JointTrajectory", "trajectory_msgs/msg/JointTrajectory").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "integer", "exponent", "leading zero", "merge", "comment", "full type"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    path = tmp_path / "my robot.yaml"
    path.write_bytes(content)
    assert load_profile(path).model_dump() == arm(command_rate_hz=100).model_dump()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{CLEAN}version: 1\n".encode(), r"line \d+: the key 'version' appears twice"),
        (CLEAN.replace("\n  ", "\n\t", 1).encode(), "line 2"),
        (f"# é\n{CLEAN}".encode("latin-1"), "Save it as UTF-8"),
        (CLEAN.replace("100.0", "12,5").encode(), "command_rate_hz: found '12,5'"),
        (CLEAN.replace("100.0", "nan").encode(), "command_rate_hz"),
        (CLEAN.replace("rate_hz: ", "rate_hz:\xa0").encode(), "no-break spaces"),
        (CLEAN.replace("  blend_s", "\xa0\xa0blend_s").encode(), r"(?s:.*)'\\xa0\\xa0blend_s' is not a known key"),
        (CLEAN.replace("100.0", "").encode(), "command_rate_hz has no value"),
        (b"", "it is empty"),
        (b"#" * (MAX_DOCUMENT_BYTES + 1), "larger than"),
    ],
    ids=["duplicate", "tab", "latin-1", "comma", "nan", "no-break space", "no-break indent", "blank", "empty", "huge"],
)
def test_a_faulty_file_is_named_with_the_cause(tmp_path, content, message):
    path = tmp_path / "robot.yaml"
    path.write_bytes(content)
    with pytest.raises(FlowerError, match=rf"robot\.yaml.*{message}"):
        load_profile(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comand_rate_hz": 10}, "comand_rate_hz is not a known key"),
        ({"outputs": [OUTPUTS[0] | {"joints": "j0"}]}, "joints: found 'j0'. Write a list"),
        ({"safety": {"blend_s": 0, "5": None}}, "decimal comma"),
        ({"version": 2}, "this release reads 1"),
        ({"joints": dict.fromkeys(JOINTS, JOINT) | {"j0": {}}}, r"joints\.j0\.unit is missing"),
        ({"grippers": {"finger": {"open": 1}}}, r"finger\.closed is missing"),
        ({"grippers": {"finger": GRIPPER | {"open": 0}}}, "open and closed are both"),
        ({"actions": {"joint_single": []}}, "joint_single is empty"),
        ({"actions": {"joint_single": [*JOINTS, "j0"]}}, "j0 appears 2 times"),
        ({"actions": {"joint_single": [*JOINTS, "thumb"]}}, "'thumb', which is not declared"),
        ({"outputs": OUTPUTS[1:]}, "drives j0, but no output carries it"),
        ({"outputs": [*OUTPUTS, POSE_OUTPUT]}, "both twist and pose"),
        ({"outputs": [OUTPUTS[0] | {"joints": [*JOINTS, "finger"]}, TWIST_OUTPUT]}, "an output of its own"),
        ({"outputs": [OUTPUTS[0] | {"horizon_s": 0.5}, *OUTPUTS[1:]]}, "horizon_s"),
        ({"outputs": [OUTPUTS[0] | {"type": "Trajectory"}]}, "Use one of JointTrajectory"),
        ({"effector_output": TWIST_OUTPUT | {"controller_timeout_s": None}}, "would keep moving"),
        ({"command_rate_hz": 5}, "Raise command_rate_hz"),
        ({"teleop": {"inputs": [OUTPUTS[0]]}}, "both an output and a teleop input"),
    ],
)
def test_an_unsafe_or_contradictory_profile_is_refused(changes, message):
    with pytest.raises(FlowerError, match=message):
        arm(**changes)


def test_a_fault_in_the_only_output_is_reported_once():
    with pytest.raises(FlowerError) as error:
        arm(outputs=[{"type": "PoseStamped"}])
    assert str(error.value) == "arm.yaml: outputs.0.topic is missing, and has no default. Add it."


def test_an_unknown_robot_lists_the_shipped_ones():
    with pytest.raises(FlowerError, match=r"no such file.*sim_arm"):
        load_profile("sim_amr")
