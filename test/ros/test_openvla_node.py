"""A small OpenVLA checkpoint behind the real node, driving the simulated arm."""

import numpy as np
import pytest
from support.openvla import edit
from support.ros import patient, running_node
from support.simulator import run_for, simulator

from flower_vla_ros import load_policy
from flower_vla_ros.models.openvla.random_weights import write_generated_checkpoint
from flower_vla_ros.robots.profile import load_profile


def test_the_arm_follows_openvla_and_holds_when_a_token_is_no_action(graph, tmp_path, monkeypatch):
    # Whatever the generated weights say, each step goes 4 to 8 mm back, left and up.
    motion = {"q01": [-0.008, 0.004, 0.004, -0.01, -0.01, -0.01, 0], "q99": [-0.004, 0.008, 0.008, 0.01, 0.01, 0.01, 1]}
    edit(
        write_generated_checkpoint(tmp_path, small=True) / "config.json", norm_stats={"bridge_orig": {"action": motion}}
    )
    policy = load_policy(tmp_path, device="cpu", stats="bridge_orig")
    predict, actions = policy.predict_batch, []

    def recording(observations, **options):
        if len(actions) == 6:
            # From here on the network itself ends every answer at once.
            policy.decoder.network.llama.lm_head.register_forward_hook(end_at_once)
        chunks = predict(observations, **options)
        actions.append(chunks[0].actions[0])
        return chunks

    def end_at_once(_, __, logits):
        logits[..., 2] = 1e3

    with simulator(graph, task="arm-pick", clock=True, real_time_factor=2, width=64, height=48) as sim:
        world, profile = sim.world, patient(load_profile("sim_arm"))
        start = world.tool_pose.position.copy()
        with running_node(graph, profile, policy, use_sim_time=True):
            graph.wait_for_status("Ready")
            monkeypatch.setattr(policy, "predict_batch", recording)
            graph.start()
            graph.wait_for_status("ended its answer early")
            places = []
            for _ in range(2):
                run_for(graph, world, 0.6)
                places.append(world.tool_pose.position.copy())
    assert len(actions) == 6
    assert places[0] - start == pytest.approx(np.sum(actions, 0)[:3], abs=0.008)
    assert np.abs(places[1] - places[0]).max() < 1e-3
