"""Writes small checkpoints with generated weights. Their actions depend on every input, and mean nothing."""

from pathlib import Path

from flower_vla_ros.models.flower.checkpoint import PolicyVariant, save_checkpoint
from flower_vla_ros.models.flower.config import PUBLISHED_HEADS, EncoderConfig, TowerConfig, small_config
from flower_vla_ros.models.flower.load import open_own
from flower_vla_ros.models.flower.network import FlowerNetwork
from flower_vla_ros.models.flower.options import Options
from flower_vla_ros.models.flower.random_weights import generated_tensors
from flower_vla_ros.models.flower.text import byte_tokenizer
from flower_vla_ros.models.flower.upstream.convert import open_published
from flower_vla_ros.models.io.hub import locate
from flower_vla_ros.models.io.weights import shapes_of
from flower_vla_ros.models.statistics import Statistics
from flower_vla_ros.policy import Dimension, PolicySpec


def plain_spec(action_space="eef_delta", state=0, **changes):
    """A spec with every column of `action_space` and `state` state dimensions, all of unknown meaning."""

    def dimensions(prefix, count):
        return [Dimension(name=f"{prefix}{column}", column=column, quantity="unknown") for column in range(count)]

    fields = {"cameras": ("primary", "wrist"), "image_size": 32, "rate_hz": 10, "chunk_length": 8, "play_steps": 4}
    actions = dimensions("a", PUBLISHED_HEADS[action_space])
    return PolicySpec(action_space=action_space, actions=actions, state=dimensions("s", state), **fields | changes)


def tiny_config(vocabulary, **changes):
    tower = TowerConfig(
        widths=(32, 32), depths=(1, 1), kernels=(8, 3), strides=(8, 2), paddings=(0, 1), window=3, ffn_ratio=1
    )
    encoder = EncoderConfig(width=32, heads=2, ffn_width=32, layers=1, max_tokens=2048, vocabulary=vocabulary)
    sizes = {"width": 32, "heads": 2, "layers": 2, "ffn_width": 32, "adaln_rank": 8, "text_length": 77}
    return small_config(vocabulary, **{"tower": tower, "encoder": encoder, **sizes, **changes})


def generated_network(config, seed=0):
    network = FlowerNetwork(config).eval()
    network.load_state_dict(generated_tensors(shapes_of(network), config, seed))
    return network


def _entry(spec, action_range):
    if action_range is None:
        action_range = [(-1, 1) if one.open is None else sorted((one.open, one.closed)) for one in spec.actions]

    def statistics(ranges):
        return Statistics(low=[low for low, _ in ranges], high=[high for _, high in ranges]) if len(ranges) else None

    state_range = spec.state_range or [(-4, 4)] * len(spec.state)
    return PolicyVariant(
        spec=spec,
        action_statistics=statistics(action_range),
        state_statistics=statistics(state_range),
        frequency=spec.rate_hz or 10,
    )


def write_tiny_checkpoint(folder, *specs, action_range=None, seed=0, tokenizer=None, **config):
    """Our format, with an entry `<robot>/<action_space>` for each spec. It takes any instruction of up to 75 bytes.

    Actions lie in `action_range`, a (low, high) for each dimension: by default -1 to 1, or closed to open.
    """
    specs = specs or (plain_spec(),)
    tokenizer = tokenizer or byte_tokenizer([])
    widths = {}
    for spec in specs:
        for dimension in spec.state:
            widths[spec.action_space] = max(widths.get(spec.action_space, 0), dimension.column + 1)
    sizes = tiny_config(tokenizer.get_vocab_size(), state_widths=widths, **config)
    entries = {f"{spec.robot or 'robot'}/{spec.action_space}": _entry(spec, action_range) for spec in specs}
    save_checkpoint(Path(folder), sizes, generated_network(sizes, seed).state_dict(), tokenizer, entries)
    return Path(folder)


def open_checkpoint(name):
    source = locate(name)
    return open_own(source, Options()) or open_published(source, Options()).checkpoint
