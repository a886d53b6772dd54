"""Turns an OpenVLA checkpoint and the user's options into a running policy."""

from typing import Any

import torch
from pydantic import RootModel

from flower_vla_ros.common.config_files import read_json, validate
from flower_vla_ros.errors import FlowerError
from flower_vla_ros.models.accel.tiers import check_options
from flower_vla_ros.models.devices import AUTOMATIC, LOADING_ADVICE, choose_device, choose_dtype, enough_memory
from flower_vla_ros.models.io.hub import Source
from flower_vla_ros.models.io.weights import is_small
from flower_vla_ros.models.openvla import files
from flower_vla_ros.models.openvla.checkpoint import Description, build_network, open_weights
from flower_vla_ros.models.openvla.config import OpenVlaConfig
from flower_vla_ros.models.openvla.decoding import Decoder
from flower_vla_ros.models.openvla.fast import accelerate
from flower_vla_ros.models.openvla.policy import OpenVlaPolicy
from flower_vla_ros.models.openvla.policy_spec import Catalogue, Options
from flower_vla_ros.models.openvla.preprocessing import Processor
from flower_vla_ros.models.openvla.presets import PRESETS, find_preset
from flower_vla_ros.models.openvla.text import WORD_START_ID, fill_prompt, prompt_ids
from flower_vla_ros.models.options import checked_options
from flower_vla_ros.models.tokens import open_tokenizer

USUAL_INSTRUCTION_TOKENS = 32


def _catalogue(source: Source, description: Description, image_size: int, options: Options) -> Catalogue:
    """A LoRA run's config still has its base model's statistics, so the separate file replaces them whole."""
    path, data_sets = source.folder / files.CONFIG, description.norm_stats or {}
    if (own := source.folder / files.STATISTICS).exists() or own.is_symlink():
        path, data_sets = own, validate(RootModel[dict[str, Any]], read_json(own), own).root
    preset = find_preset(options.preset) if options.preset else PRESETS.get((source.repo or "").lower())
    return Catalogue(data_sets, path, description.prompt, image_size, preset, options)


def _check_parts(source: Source, config: OpenVlaConfig, processor: Processor, first_id: int, last_id: int) -> None:
    if (count := len(processor.tvf_normalize_params)) != len(config.towers):
        raise FlowerError(
            f"{source.folder / files.PROCESSOR} normalises for {count} towers, and the model has "
            f"{len(config.towers)}. Use the checkpoint's own file."
        )
    if first_id != config.llama.bos_token_id or last_id >= config.llama.vocab_size:
        raise FlowerError(
            f"{source.folder / files.TOKENIZER} begins a prompt with id {first_id} and has ids up to {last_id}, but "
            f"the model needs {config.llama.bos_token_id} first and has {config.llama.vocab_size}. Use its own file."
        )


@enough_memory(LOADING_ADVICE)
def load_openvla(source: Source, device: str | None, dtype: str | None, settings: dict[str, Any]) -> OpenVlaPolicy:
    options = checked_options(Options, settings, "OpenVLA")
    if options.kernels:
        raise FlowerError("kernels is true, but only FLOWER has fused kernels, and this is OpenVLA. Omit it.")
    place = choose_device(device)
    precision = choose_dtype(dtype, place)
    check_options(options, place)
    files.check_kind(source)
    source.fetch(files.PROCESSOR, files.STATISTICS)
    folder = source.folder
    description = validate(Description, read_json(folder / files.CONFIG), folder / files.CONFIG)
    processor = validate(Processor, read_json(folder / files.PROCESSOR), folder / files.PROCESSOR)
    catalogue = _catalogue(source, description, processor.size, options)
    entry, tokenizer = catalogue.chosen(), open_tokenizer(folder / files.TOKENIZER)
    empty_prompt = prompt_ids(tokenizer, fill_prompt(entry.prompt, ""))

    weights = open_weights(files.weight_files(source), description)
    config = description.config(weights, processor.size, folder)
    _check_parts(source, config, processor, empty_prompt[0], max(WORD_START_ID, *tokenizer.get_vocab().values()))
    small = is_small(weights)
    network = build_network(
        config, weights, place, torch.float32 if small and dtype in AUTOMATIC else precision, folder
    )
    decoder = Decoder(network, processor, len(empty_prompt) + USUAL_INSTRUCTION_TOKENS + len(entry.spec.actions))
    policy = OpenVlaPolicy(decoder, tokenizer, catalogue, entry)
    accelerate(policy, options, large=not small)
    return policy
