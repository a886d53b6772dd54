"""The reference cases: outputs of the authors' code on generated weights, and those weights in the authors' files."""

import gzip
import json
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from pathlib import Path

import numpy as np
import torch
import yaml
from safetensors.torch import save_file
from support import seeded_weights

from flower_vla_ros.models.flower.config import PUBLISHED_HEADS
from flower_vla_ros.models.flower.text import byte_tokenizer
from flower_vla_ros.policy import Observation

DATA = Path(__file__).parents[1] / "fixtures" / "flower"
MANIFESTS = json.loads((DATA / "cases.json").read_text())
ACTIONS, FEATURES, BFLOAT16 = 2e-5, 1e-4, 0.03
"""The tolerances: of actions and of features in float32, and of actions in bfloat16."""
BFLOAT16_CASES = ["tiny_calvin_libero", "tiny_pret_two_frames_two_views", "tiny_pret_cfg_112"]
GPU_CASES = sorted([*product(MANIFESTS, ["float32"]), *product([*BFLOAT16_CASES, "full_libero"], ["bfloat16"])])
LAYOUTS = ("published", "pret_pt", "accelerate", "save_model", "lightning")
SHARED = "vlm.language_model.model.shared.weight"
TWIN = "vlm.language_model.model.encoder.embed_tokens.weight"


@cache
def _state_dicts():
    return json.loads(gzip.decompress((DATA / "state_dicts.json.gz").read_bytes()))


@dataclass(frozen=True)
class Case:
    name: str

    @property
    def manifest(self):
        return MANIFESTS[self.name]

    @cached_property
    def arrays(self):
        with np.load(DATA / "cases" / f"{self.name}.npz") as arrays:
            return dict(arrays)

    @cached_property
    def views(self):
        """[B, T, height, width, 3] for each camera."""

        def frames(view):
            size = view["height"], view["width"], self.manifest["seed"]
            return np.array([[seeded_weights.image(name, *size) for name in row] for row in view["names"]])

        return [frames(view) for view in self.manifest["images"].values()]

    @property
    def spaces(self):
        return tuple(list(PUBLISHED_HEADS)[index] for index in self.arrays["action_type"])

    def tensors(self):
        """By plain name, in the authors' order."""
        tensors = {}
        for entry in _state_dicts()[self.manifest["state_dict"]]:
            name, shape = entry["name"], entry["shape"]
            if "tied_to" in entry:
                tensors[name] = tensors[entry["tied_to"]]
            elif entry["kind"] == "parameter":
                tensors[name] = torch.from_numpy(seeded_weights.weight(name, shape, self.manifest["seed"]))
            else:  # The other buffers are never read.
                tensors[name] = torch.tensor(self.arrays[entry["array"]]) if "array" in entry else torch.zeros(shape)
        return tensors

    def run_config(self, **changes):
        """As Hydra saves it."""
        size, arguments = self.views[0].shape[2], self.manifest["config"] | changes
        common = {"log_dir": "${now:%Y-%m-%d}", "act_seq_len": arguments["act_window_size"]}
        arguments["act_window_size"] = "${act_seq_len}"
        if self.manifest["variant"] == "calvin":
            steps = [{"_target_": "torchvision.transforms.Resize", "size": size}, {"_target_": "ScaleImageTensor"}]
            model = {"_target_": "flower.models.flower.FLOWERVLA", **arguments}
            return common | {"model": model, "datamodule": {"transforms": {"val": {"rgb_static": steps}}}}
        data = {"interleaved_dataset_cfg": {"frame_transform_kwargs": {"resize_size": {"primary": [size, size]}}}}
        model = {"_target_": "flower_vla.agents.flower.FlowerVLA", **arguments}
        return common | {"trainer": {"agent": {"agent": model}}, "datamodule": {"datasets": data}}

    def options(self, row=0):
        """What `load_policy` needs to give one row's normalised actions."""
        runtime, instruction = self.manifest["runtime"], self.manifest["instructions"][row]
        options = {
            "device": "cpu",
            "dtype": "float32",
            "guidance": runtime["cfg_lambda"],
            "rms_norm": runtime["rms_norm"],
        }
        if runtime["prompt_embed"] == "npz":
            options["flow_vector"] = self.arrays["prompt_embed"]
        if self.manifest["variant"] == "calvin":
            return options
        return options | {
            "stats": "none",
            "action_space": self.spaces[row],
            "frequency": self.arrays["frequency"][row],
            "prompt": self.manifest["prompts"][row].removesuffix(instruction) + "{instruction}",
            "use_state": not runtime["proprio_switched_off"],
            "truncate": "long_text" in self.name,
        }

    def observation(self, row=0):
        images = {role: view[row] for role, view in zip(("primary", "wrist"), self.views, strict=False)}
        state = self.arrays["proprio"][row] if "proprio" in self.arrays else None
        return Observation(images, self.manifest["instructions"][row], state)


def write_weights(folder, tensors, layout):
    """Writes plain-named tensors as one of the authors' programs would, and returns the file."""
    path = folder / "model.safetensors"
    if layout == "published":
        twin = {TWIN: tensors[TWIN].clone()} if TWIN in tensors else {}
        save_file({name.replace("model.", ""): value for name, value in (tensors | twin).items()}, path)
    elif layout == "accelerate":
        path = folder / "checkpoint_1000" / "model.safetensors"
        path.parent.mkdir()
        save_file({f"agent.{name}": value for name, value in tensors.items() if name != TWIN}, path)
    elif layout == "save_model":
        save_file({f"module._orig_mod.{name}": value for name, value in tensors.items() if name != SHARED}, path)
    elif layout == "pret_pt":
        path = folder / "360000_model_weights.pt"
        names = {name: name.replace(".mlp.", ".mlp.c_") if name.startswith("dit.") else name for name in tensors}
        torch.save({f"agent.{names[name]}": value.bfloat16() for name, value in tensors.items()}, path)
    else:
        path = folder / "epoch=19.ckpt"
        unaveraged = {name: 0.5 * value for name, value in tensors.items()}
        torch.save({"state_dict": unaveraged, "callbacks": {"EMA": {"ema_weights": list(tensors.values())}}}, path)
    return path


def write_published(folder, case, layout="published", *, tokenizer=None, tensors=None, **arguments):
    """A case's checkpoint folder. Without BART's `tokenizer`, it works offline but its token ids are not the case's."""
    case, folder = Case(case) if isinstance(case, str) else case, Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder, tensors or case.tensors(), layout)
    (folder / "config.yaml").write_text(yaml.safe_dump(case.run_config(**arguments)))
    (tokenizer or byte_tokenizer(case.manifest["prompts"])).save(str(folder / "tokenizer.json"), pretty=False)
    return folder
