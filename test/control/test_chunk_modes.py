import numpy as np
import pytest
from support.loop import Loop, column, once
from support.robots import ScriptedPolicy, arm, mobile, spec_for

from flower_vla_ros import FlowerError

RAMP = np.outer(np.arange(1, 9) * 0.01, np.ones(8))


def loop_with(script, spec=None, **options):
    return Loop(arm(), ScriptedPolicy(spec_for(arm(), "joint_single", **spec or {}), script), **options).start()


def test_commands_are_interpolated_between_steps():
    commands = loop_with(RAMP, mode="sync").run(0.4)
    np.testing.assert_allclose(column(commands, "j0"), np.arange(1, 21) * 0.002)


def test_sync_plays_the_authors_number_of_steps_and_holds_while_it_predicts():
    loop = loop_with(RAMP, mode="sync", delay_s=1.0)
    assert loop.run(1.0) == []
    positions = column(loop.run(1.4), "j0")
    np.testing.assert_allclose(positions[19:], 0.04)
    assert "holding until the next chunk" in loop.status
    assert loop.requests[1].snapshot.stamp_ns - loop.requests[0].snapshot.stamp_ns == 1.4e9


@pytest.mark.parametrize("mode", ["async", "average", "rtc"])
@pytest.mark.parametrize("delay_s", [0, 0.1, 0.26])
def test_overlapped_chunks_never_pause_and_skip_rows_that_have_passed(mode, delay_s):
    def steady(observation):
        return RAMP + observation.state[0]

    commands = loop_with(steady, {"continues_prefix": True}, mode=mode, delay_s=delay_s, replan_steps=4).run(3)
    np.testing.assert_allclose(np.diff(column(commands, "j0")), 0.002, atol=1e-6)


def test_averaging_takes_the_mean_of_the_chunks_that_cover_a_step():
    loop = loop_with(once([0.1] * 8, [0.4] * 8), mode="average")
    loop.run(0.22)
    np.testing.assert_allclose(loop.supervisor.scheduler.plan.actions[:, 0], [0.3] * 6 + [0.4] * 2)


def test_rtc_passes_the_unplayed_rows_and_the_measured_delay():
    loop = loop_with(RAMP, {"continues_prefix": True}, mode="rtc", delay_s=0.14)
    loop.run(0.6)
    first, second = loop.requests
    assert first.prefix is None
    np.testing.assert_allclose(second.prefix, RAMP[4:])
    assert second.delay_steps == 2


def test_rtc_keeps_the_rows_that_were_played_while_it_predicted():
    loop = loop_with(once(RAMP, [0.5] * 8), {"continues_prefix": True}, mode="rtc", delay_s=0.14)
    loop.run(0.8)
    np.testing.assert_allclose(loop.supervisor.scheduler.plan.actions[:, 0], [0.05, 0.06] + [0.5] * 6)


def test_a_prefix_is_resampled_when_the_frame_falls_between_steps():
    loop = loop_with(RAMP, {"continues_prefix": True}, mode="rtc")
    loop.run(0.1)
    plan = loop.supervisor.scheduler.plan
    rows, _ = plan.rest(plan.start_ns + 425_000_000)
    np.testing.assert_allclose(rows[:, 0], [0.0525, 0.0625, 0.0725, 0.08])


@pytest.mark.parametrize(
    ("spec", "delay_s", "mode"),
    [
        ({"continues_prefix": True}, 0.1, "rtc"),
        ({}, 0.1, "async"),
        ({"chunk_length": 1, "play_steps": 1}, 0.0, "sync"),
        ({"continues_prefix": True}, 3.0, "sync"),
    ],
)
def test_auto_suits_the_policy_and_the_machine(spec, delay_s, mode):
    loop = loop_with([0.1] * 8, spec, delay_s=delay_s)
    assert loop.run(8)[-1]["j0"] == pytest.approx(0.1)
    assert loop.status.endswith(f"mode {mode}.")


def test_a_late_chunk_is_dropped_and_counted():
    loop = loop_with(once([0.1] * 8, [-1] * 8))
    loop.run(0.3)
    loop.delay_s = 1.0
    np.testing.assert_allclose(column(loop.run(1.4), "j0"), 0.1)
    assert (loop.supervisor.scheduler.late_chunks, loop.supervisor.authority) == (1, "policy")


def test_a_policy_that_is_always_too_slow_stops_and_names_the_remedy():
    loop = loop_with([0.1] * 8, mode="async", delay_s=1.0)
    assert loop.run(4) == []
    assert loop.status.startswith("stopped: 3 chunks in a row came too late")
    assert "mode:=sync" in loop.status


def test_identical_observations_are_all_answered():
    loop = loop_with([0.0] * 8)
    loop.run(2)
    assert len(loop.requests) == 5


def test_a_seed_repeats_the_noise_after_a_reset():
    loop = loop_with([0.0] * 8, {"noise_shape": (8, 8)}, seed=3)
    loop.run(0.5)
    loop.supervisor.reset(loop.now)
    loop.run(0.4)
    first, second, third = (request.noise for request in loop.requests)
    assert np.array_equal(first, third)
    assert not np.array_equal(first, second)


def test_an_output_can_lead_the_others():
    outputs = [output.model_dump(exclude_defaults=True) for output in mobile().outputs]
    outputs[2]["lead_s"] = 0.2
    profile = mobile(outputs=outputs)
    rows = np.outer(np.arange(1, 9) * 0.01, np.ones(16))
    commands = Loop(profile, ScriptedPolicy(spec_for(profile, "bimanual_nav"), rows), mode="sync").start().run(0.4)
    np.testing.assert_allclose(column(commands, "base.forward")[4::5], [0.03, 0.04, 0.05, 0.06])
    np.testing.assert_allclose(column(commands, "left/j0")[4::5], [0.01, 0.02, 0.03, 0.04])


@pytest.mark.parametrize(
    ("options", "message"), [({"mode": "rtc"}, "can't continue"), ({"replan_steps": 9}, "Lower it")]
)
def test_a_schedule_that_the_policy_cannot_keep_is_refused(options, message):
    with pytest.raises(FlowerError, match=message):
        loop_with(RAMP, **options)


@pytest.mark.parametrize("slow_s", [0.5, 1.0])
def test_auto_goes_back_to_sync_while_inference_is_slow(slow_s):
    loop = loop_with(lambda observation: RAMP + observation.state[0], {"continues_prefix": True})
    for delay_s, mode in ((0.1, "rtc"), (slow_s, "sync"), (0.1, "rtc")):
        loop.delay_s = delay_s
        positions = column(loop.run(6), "j0")
        assert loop.status.endswith(f"mode {mode}.")
        assert positions[-1] > positions[len(positions) // 2]
