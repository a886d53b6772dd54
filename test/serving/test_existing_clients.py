"""Requests as openpi's LIBERO and ALOHA examples and OpenVLA's client send them."""

import base64
import json

import numpy as np
import pytest
from support.robots import ScriptedPolicy
from support.serving import SPEC, act_body, client, exchange, fetch, frame, serving

from flower_vla_ros import Observation, load_policy
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.flower.upstream.presets import DATA_SETS, find_preset
from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint
from flower_vla_ros.policy import PolicySpec
from flower_vla_ros.serving.openpi_adapters import translate

PRIMARY, WRIST = frame(1), frame(2)
LIBERO = {
    "observation/image": PRIMARY[::-1, ::-1],
    "observation/wrist_image": WRIST[::-1, ::-1],
    "observation/state": np.zeros(8),
    "prompt": "open the drawer",
}
PADDED = np.pad(frame(3, 24, 32), ((4, 4), (0, 0), (0, 0))).transpose(2, 0, 1)
ALOHA = {"state": np.arange(14.0), "images": {"cam_high": PADDED, "cam_right_wrist": WRIST.transpose(2, 0, 1)}}


def spec(name, **changes):
    source = DATA_SETS.get(name) or find_preset(name)
    fields = {"actions": source.actions, "rate_hz": source.rate_hz, "cameras": ("primary", "wrist")}
    space = getattr(source, "action_space", "eef_delta")
    return PolicySpec(action_space=space, image_size=32, chunk_length=8, play_steps=4, **fields | changes)


class Turning(ScriptedPolicy):
    def __init__(self, spec, script):
        super().__init__(spec.with_square_images(None, turn_180=True), script)


@pytest.mark.parametrize(
    ("kind", "name", "opens", "as_rendered"),
    [
        (ScriptedPolicy, "libero", -1, True),
        (ScriptedPolicy, "libero_10", 1, False),
        (Turning, "libero_10", 1, True),
    ],
    ids=["trained on rendered frames", "trained on turned frames", "turns frames itself"],
)
def test_libero_frames_and_gripper_are_put_in_each_sides_terms(kind, name, opens, as_rendered):
    policy = kind(spec(name), [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, opens])
    with serving(policy) as url:
        actions = exchange(url, LIBERO)["actions"]
    np.testing.assert_array_equal(actions, [[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, -1]] * 8)
    seen, step = policy.observations[-1], 1 if as_rendered else -1
    np.testing.assert_array_equal(seen.images["primary"], PRIMARY[::step, ::step])
    np.testing.assert_array_equal(seen.images["wrist"], WRIST[::step, ::step])
    assert seen.instruction == "open the drawer"


def test_aloha_frames_lose_their_bars_and_the_server_supplies_the_prompt():
    state = DATA_SETS["aloha_play_dataset"].actions
    policy = ScriptedPolicy(spec("aloha_play_dataset", state=state), lambda seen: seen.state)
    with serving(policy, instruction="fold the towel") as url:
        np.testing.assert_array_equal(exchange(url, ALOHA)["actions"], [ALOHA["state"]] * 8)
    seen = policy.observations[-1]
    np.testing.assert_array_equal(seen.images["primary"], frame(3, 24, 32))
    np.testing.assert_array_equal(seen.images["wrist"], WRIST)
    assert seen.instruction == "fold the towel"


@pytest.mark.parametrize(
    ("message", "served", "cause"),
    [
        (LIBERO, spec("calvin"), "scale of its x is 0.02"),
        (LIBERO, spec("bridge_dataset"), "scale of its x is 1"),
        (LIBERO, spec("fractal20220817_data"), "unit of its x is None"),
        (LIBERO, spec("droid"), "have 8 numbers"),
        (LIBERO, spec("libero", rate_hz=10), "rate is 10"),
        (LIBERO, spec("libero", cameras=("primary", "side")), "side"),
        (LIBERO, spec("libero", state=SPEC.actions), "needs a state"),
        (ALOHA, spec("aloha_mobile"), "have 16 numbers"),
        (ALOHA, spec("libero"), "have 7 numbers"),
        (ALOHA | {"images": {"cam_high": PRIMARY}}, spec("aloha_play_dataset"), r"\[3, height, width\]"),
        ({"observation/joint_position": np.zeros(7)}, spec("droid"), "joint velocities"),
    ],
)
def test_a_pairing_whose_actions_would_mean_something_else_is_refused(message, served, cause):
    with pytest.raises(FlowerError, match=cause):
        translate(message, served, instruction="go")


@pytest.mark.parametrize("encoded", [False, True])
def test_act_answers_with_the_first_action_as_a_bare_array(encoded):
    policy = ScriptedPolicy(SPEC, np.arange(56).reshape(8, 7))
    body = act_body(unnorm_key="bridge")
    with serving(policy, load_options={"stats": "bridge"}) as url:
        status, text = fetch(url, "/act", json.dumps({"encoded": body}) if encoded else body)
    array = json.loads(json.loads(text) if encoded else text)
    assert (status, array["dtype"], array["shape"]) == (200, "<f8", [7])
    assert np.frombuffer(base64.b64decode(array["__numpy__"])).tolist() == list(range(7))
    np.testing.assert_array_equal(policy.observations[-1].images["primary"], frame())


def test_act_fails_with_a_real_status(echo):
    faults = {
        "not JSON": "Cannot read the body",
        act_body(image=frame(0, 2, 2).tolist()): "no image under 'image'",
        act_body(unnorm_key="other"): "--stats",
        act_body(instruction=5): "Pass text",
        act_body(instruction="half of \ud83d"): "instruction",
        json.dumps({"encoded": act_body(), "more": 1}): "only key",
    }
    with serving(echo) as url:
        for body, cause in faults.items():
            status, text = fetch(url, "/act", body)
            assert (status, cause in text) == (400, True), text
        echo.script = lambda _: 1 / 0
        assert fetch(url, "/act", act_body())[0] == 500


def test_act_refuses_a_policy_that_moves_joints():
    with serving(ScriptedPolicy(spec("droid", cameras=("primary",)), 0)) as url:
        status, text = fetch(url, "/act", act_body())
    assert (status, "can't serve OpenVLA's client" in text) == (400, True)


def test_openvla_takes_its_image_steps_for_the_node_and_for_libero_but_not_for_act(tmp_path):
    write_generated_checkpoint(tmp_path / "openvla", small=True)
    local = load_policy(tmp_path / "openvla", preset="openvla/openvla-7b-finetuned-libero-spatial")
    rendered = Observation({"primary": PRIMARY}, LIBERO["prompt"])
    expected = local.predict(rendered).actions
    with serving(local) as url, client(url) as remote:
        np.testing.assert_array_equal(remote.predict(rendered).actions, expected)
        np.testing.assert_array_equal(exchange(url, LIBERO)["actions"], expected * [*[1] * 6, -2] + [*[0] * 6, 1])
        status, text = fetch(url, "/act", act_body(unnorm_key="bridge_orig"))
        assert fetch(url, "/act", act_body(unnorm_key="absent"))[0] == 400
    plain = local.for_http("bridge_orig").predict(Observation({"primary": frame()}, "go")).actions[0]
    assert (status, base64.b64decode(json.loads(text)["__numpy__"])) == (200, plain.tobytes())
