"""FLOWER against the outputs of its authors' code."""

import json
import shutil
import zlib
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import seeded_weights
from support.reference_cases import ACTIONS, BFLOAT16, BFLOAT16_CASES, DATA, FEATURES, MANIFESTS, Case, write_published

from flower_vla_ros import FlowerError, load_policy
from flower_vla_ros.models.flower.config import PUBLISHED_HEADS
from flower_vla_ros.models.flower.flow import FlowConditioning, FlowTransformer
from flower_vla_ros.models.flower.network import sample_times
from flower_vla_ros.models.flower.text import fill_prompt, read_tokenizer, tokenize
from flower_vla_ros.models.flower.upstream import presets
from flower_vla_ros.models.flower.upstream.convert import TOKENIZER_REPO
from flower_vla_ros.models.flower.vlm import CLIP_MEAN, CLIP_STD
from flower_vla_ros.models.images import normalise, resize
from flower_vla_ros.models.io.hub import download

CASES = [pytest.param(name, marks=[pytest.mark.full_size] * name.startswith("full")) for name in MANIFESTS]
INPUTS = ("rope_", "freq", "action_type", "text_mask", "proprio", "input_ids", "noise", "loss_t", "loss_n", "loss_u")


@cache
def downloaded_tokenizer():
    try:
        return read_tokenizer(download(TOKENIZER_REPO, ("tokenizer.json",)) / "tokenizer.json")
    except FlowerError:
        return None


@pytest.fixture
def bart_tokenizer():
    if downloaded_tokenizer() is None:
        pytest.skip(f"the tokenizer of {TOKENIZER_REPO} is not cached, and the hub can't be reached")
    return downloaded_tokenizer()


@pytest.fixture(scope="module", params=CASES)
def loaded(request, tmp_path_factory):
    """A case, its checkpoint's folder, and the policy for its first row."""
    case, folder = Case(request.param), tmp_path_factory.mktemp("case")
    tensors = case.tensors()
    for key, checksum in case.manifest["weight_crc32"].items():
        assert zlib.crc32(tensors[key].numpy().tobytes()) == checksum
    write_published(folder, case, tensors=tensors, tokenizer=downloaded_tokenizer())
    del tensors
    # The recorded stages include those that the fast path computes once, and then has no weights for.
    with patch.object(FlowTransformer, "drop_signal_layers"):
        policy = load_policy(folder, **case.options())
    yield case, folder, policy
    shutil.rmtree(folder)


def inputs_of(case):
    arrays = {name: torch.from_numpy(array) for name, array in case.arrays.items()}
    frames = torch.from_numpy(np.concatenate(case.views, 1))
    # The calvin variant's authors attend to padding.
    mask = arrays["text_mask"] if case.manifest["variant"] == "pret" else torch.ones_like(arrays["text_mask"])
    valid = torch.arange(arrays["noise"].shape[-1]) < torch.tensor([[PUBLISHED_HEADS[space]] for space in case.spaces])
    conditions = FlowConditioning(case.spaces, arrays["frequency"], valid.float(), arrays.get("proprio"))
    return (frames, arrays["input_ids"], mask), conditions, arrays


def stages_of(network, case):
    observed, conditions, arrays = inputs_of(case)
    flow, vlm, stages = network.flow, network.vlm, {}

    def keep_first(module, name, pick):
        def hook(_, __, output):
            stages[name] = pick(output)
            handle.remove()

        handle = module.register_forward_hook(hook)

    keep_first(vlm.vision_tower, "vision_tower", lambda grid: grid[:1, :32].flatten(2).mT)
    keep_first(vlm.projector, "image_features", lambda tokens: tokens.reshape(len(case.spaces), -1, tokens.shape[-1]))
    keep_first(flow.blocks[0], "block0", lambda x: x)

    def velocity(encoded, noisy, times):
        (step,) = flow.prepare(times[:, None], encoded, conditions)
        return flow(noisy * conditions.valid[:, None], step, conditions)

    encoded, ones = network.vlm(*observed), torch.ones(len(case.spaces))
    stages |= {
        "encoder_features": encoded.features,
        "encoder_mask": encoded.mask,
        "prompt_embed": network.vlm.flow_vector,
    }
    with patch.object(flow, "signals", wraps=flow.signals) as signals:
        stages["velocity"] = velocity(encoded, arrays["noise"], ones)
    stages["global_cond"] = signals.call_args.args[0][:, 0]
    if "velocity_uncond" in arrays:
        blank = encoded.and_without_text(network.config.guidance_start).features[len(ones) :]
        stages["velocity_uncond"] = velocity(replace(encoded, features=blank), arrays["noise"], ones)
    if "loss" in arrays:
        target, noise, times = arrays["loss_target"], arrays["loss_noise"], arrays["loss_t"]
        stages["loss_velocity"] = velocity(encoded, torch.lerp(target, noise, times[:, None, None]), times)
        stages["loss"] = network.loss(encoded, conditions, target, times, noise)
    stages["actions"] = network.sample(encoded, conditions, arrays["noise"])
    return stages


def test_every_recorded_stage_matches(loaded):
    case, _, policy = loaded
    with torch.inference_mode():
        stages = stages_of(policy.network, case)
    assert stages.keys() == {key for key in case.arrays if not key.startswith(INPUTS)}
    for stage, found in stages.items():
        expected = case.arrays[stage]
        kept = found[..., : expected.shape[-1]] if case.manifest["feature_channels"] else found
        tolerance = ACTIONS if stage.startswith(("actions", "velocity", "loss")) else FEATURES
        assert_allclose(kept.numpy(), expected, rtol=0, atol=tolerance, err_msg=stage)


@pytest.mark.usefixtures("bart_tokenizer")
def test_load_policy_gives_the_authors_actions(loaded):
    case, folder, first = loaded
    rows = range(len(case.spaces) if case.name == "tiny_pret_mixed" else 1)
    if case.manifest["variant"] == "calvin":
        # In the authors' batches, only the longest prompt has no padding to attend to.
        rows = [case.arrays["text_mask"].sum(1).argmax()]
    for row in rows:
        policy = first if row == 0 or case.options(row) == case.options() else load_policy(folder, **case.options(row))
        chunk = policy.predict(case.observation(row), noise=case.arrays["noise"][row])
        expected = case.arrays["actions"][row, :, : PUBLISHED_HEADS[case.spaces[row]]]
        assert_allclose(chunk.actions, expected, rtol=0, atol=ACTIONS)


@pytest.mark.parametrize("name", [*BFLOAT16_CASES, pytest.param("full_libero", marks=pytest.mark.full_size)])
def test_bfloat16_stays_close(name, tmp_path, bart_tokenizer):
    case = Case(name)
    write_published(tmp_path, case, "pret_pt", tokenizer=bart_tokenizer)
    policy = load_policy(tmp_path, **case.options() | {"dtype": "bfloat16"})
    shutil.rmtree(tmp_path)
    assert {parameter.dtype for parameter in policy.network.parameters()} == {torch.bfloat16}
    actions = policy.predict(case.observation(), noise=case.arrays["noise"][0]).actions
    assert_allclose(actions, case.arrays["actions"][0, :, : actions.shape[1]], rtol=0, atol=BFLOAT16)


def test_uniform_times_are_spread_as_the_authors_spread_them(monkeypatch):
    arrays = Case("tiny_pret_mixed").arrays
    monkeypatch.setattr(torch, "rand", lambda *_, **__: torch.tensor(arrays["loss_u"]))
    assert_allclose(sample_times("uniform", 4), arrays["loss_t"], atol=1e-7)


@pytest.mark.parametrize("pair", json.loads((DATA / "preprocess.json").read_text()), ids=lambda pair: pair["key"])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_images_are_prepared_as_the_authors_prepare_them(pair, as_on_a_gpu, request):
    if as_on_a_gpu:
        request.getfixturevalue("stand_in_cuda")
    image = torch.from_numpy(seeded_weights.image(pair["image"], pair["height"], pair["width"]))
    with np.load(DATA / "preprocess.npz") as arrays:
        expected, normalised = arrays[f"{pair['key']}_resized"], arrays[f"{pair['key']}_normalized"]
    found = normalise(torch.from_numpy(expected)[None], CLIP_MEAN, CLIP_STD)[0, :, ::8, ::8]
    assert_allclose(found, normalised, atol=1e-6)
    size = expected.shape[0]
    if pair["pipeline"] == "pret":
        error = np.abs(resize(image, size, "lanczos").numpy().astype(int) - expected)
        assert error.max() <= 1
        assert error.mean() < 1e-3
    elif expected.shape[1] == size:
        assert_array_equal(resize(image, size, "bilinear"), expected)
    else:  # The authors keep the aspect ratio, which their model then rejects.
        assert resize(image, size, "bilinear").shape == (size, size, 3)


def test_prompts_and_tokens_match(bart_tokenizer):
    data_sets = {
        "bridge": "bridge_dataset",
        "google_robot": "fractal20220817_data",
        "kitchen": "kit_irl_real_kitchen_lang",
        "droid": "eef_droid",
        "libero_rlds": "libero_10",
        "aloha": "aloha_mobile",
        "dobbe": "dobbe",
    }
    templates = {f"pret_{name}": presets.DATA_SETS[key].prompt for name, key in data_sets.items()}
    templates |= {f"calvin_{style}".removesuffix("_default"): text for style, text in presets.CALVIN_PROMPTS.items()}
    printed_tensor = "tf.Tensor(b'{instruction}', shape=(), dtype=string)"
    templates["pret_bridge_as_trained"] = templates["pret_bridge"].replace("{instruction}", printed_tensor)
    for row in json.loads((DATA / "prompts.json").read_text()):
        prompt, pret = fill_prompt(templates[row["preset"]], row["instruction"]), row["preset"].startswith("pret")
        assert prompt == row["prompt"]
        ids, mask = tokenize(bart_tokenizer, [prompt], 50 if pret else 77, pad=pret, truncate=True)
        assert (ids[0].tolist(), mask[0].tolist()) == (row["input_ids"], row["attention_mask"])
