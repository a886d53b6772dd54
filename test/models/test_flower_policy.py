"""What a FLOWER policy does with its inputs, and the folder format that it is saved in."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.checkpoints import generated_network, plain_spec, tiny_config, write_tiny_checkpoint

from flower_vla_ros import Dimension, FlowerError, Observation, load_policy
from flower_vla_ros.models.flower.checkpoint import PolicyVariant, read_checkpoint, save_checkpoint
from flower_vla_ros.models.flower.network import prefix_weights
from flower_vla_ros.models.flower.policy import FlowerPolicy
from flower_vla_ros.models.flower.text import byte_tokenizer, fill_prompt, word_tokenizer

RANDOM = np.random.default_rng(0)
A, B = RANDOM.integers(0, 256, (2, 24, 40, 3), np.uint8)
NOISE = 0.3 * RANDOM.standard_normal((8, 16))


def observe(primary=A, wrist=B, instruction="pick up the cube", state=(0.1, 0.2, 0.3)):
    return Observation({"primary": primary, "wrist": wrist}, instruction, state)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    spec = plain_spec("eef_delta", state=3, frames=2)
    return write_tiny_checkpoint(
        tmp_path_factory.mktemp("policy"), spec, action_range=[(10, 14)] * 7, pooled_context="mean"
    )


@pytest.fixture(scope="module")
def policy(folder):
    return load_policy(folder, device="cpu")


@pytest.fixture
def usual(policy):
    return policy.predict(observe(), noise=NOISE).actions


@pytest.mark.parametrize(
    "change",
    [{"primary": B}, {"wrist": A}, {"primary": np.stack([B, A])}, {"instruction": "wave"}, {"state": (1, 2, 3)}],
)
def test_every_input_matters_and_none_is_remembered(policy, usual, change):
    assert np.abs(policy.predict(observe(**change), noise=NOISE).actions - usual).max() > 1e-3
    assert_array_equal(policy.predict(observe(), noise=NOISE).actions, usual)


def test_noise_is_fresh_unless_given(policy):
    assert not np.array_equal(policy.predict(observe()).actions, policy.predict(observe()).actions)


def test_a_single_image_is_repeated_and_another_count_is_taken_as_given(policy, usual):
    assert_array_equal(policy.predict(observe(np.stack([A, A])), noise=NOISE).actions, usual)
    assert np.abs(policy.predict(observe(A[None]), noise=NOISE).actions - usual).max() > 1e-3


def test_read_only_and_reversed_views_are_taken(policy, usual):
    view = A[..., ::-1].copy()[..., ::-1]
    view.flags.writeable = False
    assert_array_equal(policy.predict(observe(view), noise=NOISE).actions, usual)


def test_model_view_is_what_the_network_sees(policy, usual):
    assert_array_equal(policy.predict(observe(policy.model_view(A)), noise=NOISE).actions, usual)


def test_a_row_does_not_depend_on_its_batch(policy):
    observations = [
        observe(instruction="go"),
        observe(A[:20]),
        observe(B, instruction="a much longer instruction"),
    ] * 17
    prefixes = [None, np.full((4, 7), 12), None] * 17
    chunks = policy.predict_batch(observations, noise=[NOISE] * 51, prefix=prefixes, delay_steps=[1] * 51)
    for index in (0, 1, 2, 50):
        alone = policy.predict(observations[index], noise=NOISE, prefix=prefixes[index], delay_steps=1)
        assert_allclose(chunks[index].actions, alone.actions, atol=1e-5)
    assert policy.predict_batch([]) == []


def test_prefix_weights_follow_the_papers_schedule():
    assert_allclose(prefix_weights(10, 6, 2), [1, 1, 0.5706, 0.2871, 0.1145, 0.0258, 0, 0, 0, 0], atol=1e-4)
    assert_allclose(prefix_weights(4, 2, 9), [1, 1, 0, 0])


def test_a_chunk_continues_its_prefix_in_output_units(policy, usual):
    prefix = np.full((6, 7), 13.5)
    continued = policy.predict(observe(), noise=NOISE, prefix=prefix, delay_steps=2).actions
    assert np.abs(continued - 13.5)[:2].mean() < 0.05 * np.abs(usual - 13.5)[:2].mean()
    assert np.abs(continued - 13.5)[5].mean() > 0.5
    for nothing in ([], np.zeros((0, 7))):
        assert_array_equal(policy.predict(observe(), noise=NOISE, prefix=nothing, delay_steps=2).actions, usual)


def test_relative_joints_are_offsets_from_the_state():
    joint, gripper = Dimension(name="j", column=0, quantity="joint"), Dimension(name="g", column=1, quantity="gripper")
    spec = plain_spec("joint_single").model_copy(update={"actions": (joint, gripper), "state": (joint, gripper)})
    network = generated_network(tiny_config(260, state_widths={"joint_single": 2}))

    def actions(relative, prefix):
        entry = PolicyVariant(spec=spec, action_statistics=None, frequency=10, relative_joints=relative)
        policy = FlowerPolicy(network, byte_tokenizer([]), entry)
        return policy.predict(observe(state=(2, 1)), noise=NOISE, prefix=[prefix], delay_steps=1).actions

    assert_allclose(actions(True, [2.5, 0.5]), actions(False, [0.5, 0.5]) + np.array([2, 0]), atol=1e-6)


@pytest.mark.parametrize(
    ("observation", "arguments", "message"),
    [
        (Observation({"primary": A}, "go"), {}, "Add 'wrist'"),
        (observe(A.astype(float)), {}, "uint8"),
        (observe(np.stack([A] * 500)), {}, "fewer or smaller frames"),
        (observe(state=None), {}, "needs state"),
        (observe(state=(1, 2, np.nan)), {}, "NaN"),
        (observe(instruction="x" * 75 + "tail"), {}, "'tail' would be cut off"),
        (observe(instruction="\udc80"), {}, "not valid Unicode"),
        (observe(), {"noise": NOISE[:, :7]}, r"\[8, 16\]"),
        (observe(), {"prefix": np.zeros((9, 7))}, "9 rows"),
        (observe(), {"prefix": np.zeros((2, 16))}, r"\[n, 7\]"),
        (observe(), {"delay_steps": -1}, "delay_steps is -1"),
    ],
)
def test_bad_input_is_refused(policy, observation, arguments, message):
    with pytest.raises(FlowerError, match=message):
        policy.predict(observation, **arguments)


def test_braces_in_an_instruction_stay_text():
    assert fill_prompt("{robot} {instruction}", "{0} {instruction}") == "{robot} {0} {instruction}"


def test_an_unknown_word_lists_the_known_ones(tmp_path):
    policy = load_policy(write_tiny_checkpoint(tmp_path, tokenizer=word_tokenizer(["pick the red cube"])))
    plain, dressed = (policy.predict(observe(instruction=text), noise=NOISE) for text in ("red cube", " Red CUBE!"))
    assert_array_equal(plain.actions, dressed.actions)
    with pytest.raises(FlowerError, match=r"\['Teal'\].*cube, pick, red, the"):
        policy.predict(observe(instruction="pick the Teal cube"))


def test_stats_and_action_space_choose_among_entries(tmp_path):
    pairs = [("bimanual_nav", "mobile"), ("eef_delta", "arm"), ("joint_single", "arm")]
    write_tiny_checkpoint(tmp_path, *(plain_spec(space, robot=robot) for space, robot in pairs))
    assert load_policy(tmp_path, stats="mobile").spec.action_space == "bimanual_nav"
    assert load_policy(tmp_path, stats="arm/joint_single").spec.action_space == "joint_single"
    assert load_policy(tmp_path / "model.safetensors", action_space="eef_delta").spec.robot == "arm"
    for options, message in [
        ({"stats": "arm"}, "several policies.*arm/eef_delta"),
        ({"stats": "arm", "action_space": "bimanual_nav"}, "never trained"),
        ({"preset": "calvin"}, "describes itself"),
    ]:
        with pytest.raises(FlowerError, match=message):
            load_policy(tmp_path, **options)


def test_options_override_the_checkpoint(folder, usual):
    policy = load_policy(folder, chunk_length=3, device="cpu")
    assert (policy.spec.noise_shape, policy.spec.play_steps) == ((3, 16), 3)
    assert_allclose(policy.predict(observe(), noise=NOISE[:3]).actions, usual[:3], atol=1e-5)
    for option in ({"sampling_steps": 2}, {"guidance": 2}, {"frequency": 3}, {"prompt": "a {instruction}"}):
        assert np.abs(load_policy(folder, **option).predict(observe(), noise=NOISE).actions - usual).max() > 1e-3


def test_saving_never_overwrites_and_leaves_nothing_half_written(folder, tmp_path):
    saved = read_checkpoint(folder)
    with pytest.raises(FlowerError, match="already exists"):
        save_checkpoint(folder, saved.config, saved.network().state_dict(), saved.tokenizer, saved.entries)
    with pytest.raises(AttributeError):
        save_checkpoint(tmp_path / "new", saved.config, {"broken": None}, saved.tokenizer, saved.entries)
    assert list(tmp_path.iterdir()) == []


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "flower.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(FlowerError, match="format_version 2"):
        load_policy(tmp_path)


def test_the_loader_alone_imports_no_torch():
    code = "import sys; from flower_vla_ros import load_policy; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_head_has_the_width_that_the_checkpoints_config_gives_it(tmp_path):
    actions = [Dimension(name=f"a{column}", column=column, quantity="unknown") for column in range(20)]
    spec = plain_spec().model_copy(update={"action_space": "hand", "actions": tuple(actions)})
    policy = load_policy(write_tiny_checkpoint(tmp_path / "hand", spec, action_heads={"hand": 21}, action_dim=21))
    assert policy.spec.action_width == 21
    assert policy.predict(Observation(dict.fromkeys(spec.cameras, A), "go")).actions.shape == (8, 20)
