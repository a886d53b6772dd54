"""The outputs of the authors' code, on each tier of a real GPU, within the CPU's tolerances."""

import shutil

import numpy as np
import pytest
from support import openvla
from support.gpu import assert_values, load_on_tier
from support.reference_cases import ACTIONS, BFLOAT16, GPU_CASES, Case, write_published

from flower_vla_ros.models.flower.text import PAD_ID


@pytest.fixture(scope="module", params=GPU_CASES, ids="-".join)
def written(request, tmp_path_factory):
    name, dtype = request.param
    folder = write_published(tmp_path_factory.mktemp("case"), name, "published" if dtype == "float32" else "pret_pt")
    yield Case(name), dtype, folder
    shutil.rmtree(folder)


def test_flower(written, tier, monkeypatch):
    case, dtype, folder = written
    # In the authors' calvin batches, only the longest prompt has no padding to attend to.
    row = case.arrays["text_mask"].sum(1).argmax() if case.manifest["variant"] == "calvin" else 0

    def recorded_tokens(_, __, length, **___):
        """So that BART's tokenizer need not be downloaded."""
        ids, mask = case.arrays["input_ids"][row], case.arrays["text_mask"][row]
        padding = (0, length - len(ids))
        return np.pad(ids, padding, constant_values=PAD_ID)[None].astype(int), np.pad(mask, padding)[None].astype(int)

    monkeypatch.setattr("flower_vla_ros.models.flower.policy.tokenize", recorded_tokens)
    policy = load_on_tier(folder, tier, **case.options(row) | {"dtype": dtype})
    actions = policy.predict(case.observation(row), noise=case.arrays["noise"][row]).actions
    expected = case.arrays["actions"][row, :, : actions.shape[1]]
    assert_values(actions, expected, ACTIONS if dtype == "float32" else BFLOAT16)


@pytest.mark.parametrize("tier", ["compiled", "graph", "eager"], indirect=True)
@pytest.mark.parametrize("name", openvla.CASES)
def test_openvla(name, tier, tmp_path):
    case, expected = openvla.CASES[name], openvla.arrays(name)
    options = {"stats": case["unnorm_key"], "prompt": case["prompt_style"], "dtype": "float32"}
    policy = load_on_tier(openvla.write_case(tmp_path, name), tier, **options)
    view, prompt = policy.model_view(expected["image"]), expected["input_ids"].tolist()
    (logits,) = policy.decoder.action_logits([view], [prompt], expected["generated_ids"][None])
    assert_values(logits, expected["step_logits"][:, 64:320], 2e-4)
