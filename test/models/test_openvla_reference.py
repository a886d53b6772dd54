"""OpenVLA against the outputs of its authors' code."""

import hashlib
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support.openvla import CASES, DATA, NORMALISATION, arrays, case_weights, read, recorded_tokenizer, write_case

from flower_vla_ros import FlowerError, Observation, load_policy
from flower_vla_ros.common.resize import stretch
from flower_vla_ros.errors import NoActionError
from flower_vla_ros.models.io.weights import LazyTensor, skeleton
from flower_vla_ros.models.openvla import preprocessing, text
from flower_vla_ros.models.openvla.checkpoint import Description
from flower_vla_ros.models.openvla.config import OpenVlaConfig
from flower_vla_ros.models.openvla.network import OpenVlaNetwork
from flower_vla_ros.models.openvla.random_weights import PROCESSOR
from flower_vla_ros.models.openvla.tensor_names import network_weights, published_shapes
from flower_vla_ros.models.statistics import Statistics

IMAGES = np.load(DATA / "images.npz")
FAULTS = {"early_eos": "ended its answer early: for z", "out_of_range": "left the action range: for x"}


def load_case(folder, name, **options):
    case = CASES[name]
    return load_policy(folder, device="cpu", stats=case["unnorm_key"], prompt=case["prompt_style"], **options)


@pytest.mark.parametrize("name", CASES)
def test_every_stage_of_a_case(name, tmp_path):
    case, expected, weights = CASES[name], arrays(name), case_weights(name)
    stored = b"".join(weights[key].numpy().tobytes() for key in sorted(weights))
    assert hashlib.sha256(stored).hexdigest() == case["weights_sha256"]
    plain = load_case(write_case(tmp_path, name), name, fast=False)
    network, seen, logits = plain.decoder.network, {}, []
    network.projector.register_forward_hook(lambda _, given, made: seen.update(towers=given[0][0], patches=made[0]))
    network.llama.lm_head.register_forward_hook(lambda _, __, made: logits.append(made[0, 0]))
    observation = Observation({"primary": expected["image"]}, case["instruction"])
    steps, kept = len(expected["generated_ids"]), expected["patch_index"]

    pixels = plain.decoder.processor.pixels(torch.from_numpy(plain.model_view(expected["image"])[None]))
    assert_allclose(pixels[0, :, ::5, ::5], expected["every_fifth_pixel"], rtol=0, atol=1e-6)
    assert plain.prompt_ids(case["instruction"]) == expected["input_ids"].tolist()
    assert_array_equal(plain.generate([observation])[0, :steps], expected["generated_ids"])
    assert_allclose(seen["towers"][kept], expected["tower_features"], rtol=0, atol=5e-5)
    assert_allclose(seen["patches"][kept], expected["projected_patches"], rtol=0, atol=1e-6)
    assert_allclose(torch.stack(logits)[:steps, 31680:], expected["step_logits"], rtol=0, atol=2e-4)
    centres = plain.action_tokens.decode(expected["decoded_ids"])
    assert_allclose(centres, expected["normalized_actions"], rtol=0, atol=1e-12)
    assert_allclose(plain.entry.statistics.restore(centres, np.float64), expected["actions"], rtol=0, atol=1e-12)

    policy = load_case(tmp_path, name)
    view, prompt = policy.model_view(expected["image"]), expected["input_ids"].tolist()
    (together,) = policy.decoder.action_logits([view], [prompt], expected["generated_ids"][None])
    assert_allclose(together[0], expected["first_logits"], rtol=0, atol=2e-4)
    assert_allclose(together, expected["step_logits"][:, 64:320], rtol=0, atol=2e-4)
    if name in FAULTS:
        assert_array_equal(policy.generate([observation])[0, :steps], expected["generated_ids"])
        with pytest.raises(NoActionError, match=FAULTS[name]):
            policy.predict(observation)
    else:
        assert_allclose(policy.predict(observation).actions, expected["actions"][None], rtol=0, atol=1e-12)


def test_the_libero_preset_takes_the_simulators_frame_even_in_bfloat16(tmp_path):
    name, preset = "libero_finetune", "openvla/openvla-7b-finetuned-libero-spatial"
    policy, expected = load_case(write_case(tmp_path, name), name, preset=preset, dtype="bfloat16"), arrays(name)
    assert np.abs(policy.model_view(IMAGES["libero_raw"]).astype(int) - expected["image"]).max() <= 1
    chunk = policy.predict(Observation({"primary": IMAGES["libero_raw"]}, CASES[name]["instruction"]))
    assert_allclose(chunk.actions[0], expected["actions"], rtol=0, atol=1e-12)
    gripper = policy.spec.actions[-1]
    assert gripper.binary
    for row in read("actions.json")["libero_gripper"]:
        assert np.sign(abs(row["model"] - gripper.open) - abs(row["model"] - gripper.closed)) == row["libero"]


@pytest.mark.parametrize("name", ["libero", "bridge"])
def test_each_evaluation_step(name):
    raw = preprocessing.evaluation_steps(IMAGES[f"{name}_raw"], ["rotate"] if name == "libero" else [], 224)
    assert_array_equal(preprocessing.jpeg_round_trip(raw), IMAGES[f"{name}_after_jpeg"])
    error = np.abs(stretch(IMAGES[f"{name}_after_jpeg"], 224, "lanczos").astype(int) - IMAGES[f"{name}_after_resize"])
    assert error.max() <= 1
    assert error.mean() < 0.003
    assert_array_equal(preprocessing.centre_crop(IMAGES[f"{name}_after_resize"], 224), IMAGES[f"{name}_after_crop"])


def test_the_crop_alone_also_resizes():
    assert_array_equal(preprocessing.evaluation_steps(IMAGES["direct_raw"], ["crop"], 224), IMAGES["direct_after_crop"])


@pytest.mark.parametrize("key", [key for key in IMAGES if key.endswith("_uint8")])
def test_each_strategy_of_the_processor(key):
    name, _, strategy = key.removesuffix("_uint8").partition("_")
    stored = PROCESSOR | {"image_resize_strategy": strategy.replace("_", "-"), "tvf_normalize_params": NORMALISATION}
    processor = preprocessing.Processor.model_validate(stored)
    view = processor.view(IMAGES[f"{name}_image"])
    assert_array_equal(view, IMAGES[key])
    if strategy == "resize_naive":
        pixels = processor.pixels(torch.from_numpy(view[None]))[0, :, ::5, ::5]
        assert_allclose(pixels, IMAGES[f"{name}_resize_naive_every_fifth_pixel"], rtol=0, atol=1e-6)


def test_the_processors_stored_steps_win_over_its_summary():
    stored = {"tvf_do_letterbox": True, "tvf_resize_params": [{"size": 224, "interpolation": 3}] * 2}
    processor = preprocessing.Processor.model_validate(PROCESSOR | stored)
    assert_array_equal(processor.view(IMAGES["tall_image"]), IMAGES["tall_letterbox_uint8"])
    assert processor.tvf_normalize_params[0].mean == (0.485, 0.456, 0.406)
    with pytest.raises(FlowerError, match="Crop it first"):
        processor.model_copy(update={"tvf_do_letterbox": False}).view(np.zeros((1, 4000, 3), np.uint8))


def test_prompts_end_in_one_word_start():
    for row in read("prompts.json"):
        if row["instruction"] is not None:
            assert text.fill_prompt(text.prompt_template(row["style"]), row["instruction"]) == row["prompt"]
        ids = row["tokenizer_ids"]
        expected = ids if row["prompt"].endswith(" ") else [*ids, 29871]
        assert text.prompt_ids(recorded_tokenizer(row["prompt"], ids), row["prompt"]) == expected


def test_action_tokens_in_both_directions():
    table, tokens = read("actions.json"), text.ActionTokens(OpenVlaConfig().action_ids)
    assert_array_equal(tokens.centres, table["bin_centers"])
    for row in table["token_to_action"]:
        centres = tokens.decode([row["token"]] * 7)
        assert centres[0] == row["normalized"]
        for key, actions in row["actions"].items():
            statistics = Statistics.model_validate(table["norm_stats"][key]["action"])
            assert_allclose(statistics.restore(centres, np.float64), actions, rtol=0, atol=1e-12)
    for row in table["action_to_token"]:
        assert (tokens.encode(row["normalized"]), tokens.decode(row["token"])) == (row["token"], row["decodes_to"])


def test_the_full_size_model_accounts_for_every_published_tensor():
    manifest, read_names = read("full_size.json"), []

    def stored(name, shape):
        return LazyTensor(tuple(shape), lambda: read_names.append(name) or torch.empty(shape[0], 0))

    weights = {name: stored(name, shape) for name, shape in manifest["state_dict"].items()}
    description = Description.model_validate({"text_config": {"model_type": "llama", "vocab_size": 32064}})
    config = description.config(weights, 224, "the manifest")
    assert config == OpenVlaConfig()
    assert config.llama.model_dump().items() <= manifest["resolved_text_config"].items()
    network = skeleton(lambda: OpenVlaNetwork(config))
    shapes = published_shapes(network)
    assert shapes == {name: one.shape for name, one in weights.items()}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (982, 7_541_237_184)
    for ours in network_weights(weights, network, "the manifest").values():
        assert len(ours.read()) == ours.shape[0]
    assert len(read_names) == len(set(read_names)) == 982 - 43
