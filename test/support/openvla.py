"""OpenVLA's reference cases as checkpoints. The arrays are the outputs of its authors' code on generated weights."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from support.openvla_weights import seeded_weight
from tokenizers import Tokenizer, models, processors

from flower_vla_ros.models.openvla.random_weights import PROCESSOR

DATA = Path(__file__).parents[1] / "fixtures" / "openvla"


def read(name):
    return json.loads((DATA / name).read_text(encoding="utf-8"))


MANIFEST = read("cases.json")
CASES = MANIFEST["cases"]
NORMALISATION = [
    {"mean": [0.484375, 0.455078125, 0.40625], "std": [0.228515625, 0.2236328125, 0.224609375]},
    {"mean": [0.5] * 3, "std": [0.5] * 3},
]


def arrays(name):
    with np.load(DATA / "cases.npz") as stored:
        return {key.removeprefix(f"{name}/"): stored[key] for key in stored if key.startswith(f"{name}/")}


def recorded_tokenizer(prompt, ids):
    """Llama's own can't be shipped. This gives its `ids` for exactly `prompt`, and another last id for other text."""
    tokenizer = Tokenizer(models.WordLevel({"<unk>": 0, prompt: ids[-1]}, unk_token="<unk>"))
    start = {"id": "start", "ids": ids[:-1], "tokens": list(map(str, ids[:-1]))}
    tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[start])
    return tokenizer


@cache
def case_weights(name):
    seed, loud = CASES[name]["seed"], CASES[name]["loud_rows"]
    shapes = MANIFEST["state_dict"]
    return {key: torch.from_numpy(seeded_weight(key, shape, seed, loud)) for key, shape in shapes.items()}


def write_case(folder, name):
    """In two bfloat16 shards."""
    case, weights = CASES[name], case_weights(name)
    places = {key: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, key in enumerate(weights)}
    for shard in set(places.values()):
        save_file({key: weights[key].bfloat16() for key in weights if places[key] == shard}, folder / shard)
    documents = {
        "model.safetensors.index.json": {"weight_map": places},
        "config.json": MANIFEST["config"],
        "preprocessor_config.json": PROCESSOR | {"tvf_normalize_params": NORMALISATION},
        "dataset_statistics.json": case["dataset_statistics"],
    }
    for file, document in documents.items():
        if document:
            (folder / file).write_text(json.dumps(document))
    tokenizer = recorded_tokenizer(case["prompt"], arrays(name)["tokenizer_ids"].tolist())
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    return folder


def edit(path, **changes):
    """Replaces keys of a JSON file. A dictionary is merged into the one that it finds."""
    document = json.loads(path.read_text())
    for key, value in changes.items():
        document[key] = document.get(key, {}) | value if isinstance(value, dict) else value
    path.write_text(json.dumps(document))
