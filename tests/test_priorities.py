"""Proportional prioritized sampling."""

from types import SimpleNamespace

import dqn_per as script
import numpy as np
import pytest
import torch
from helpers import read_result, train
from test_replay import make_time_step


def make_replay(errors, alpha, capacity=None):
    args = script.Args(buffer_size=capacity or len(errors), prioritized_replay_eps=1e-12)
    replay = script.PrioritizedReplayBuffer(args, make_time_step(1), alpha)
    replay.update_priorities(np.arange(len(errors)), torch.tensor(errors))
    return replay


@pytest.mark.parametrize("size", [1, 7, 33, 1000])
@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_frequencies_follow_p_to_the_alpha(size, alpha):
    rng = np.random.default_rng(size)
    errors = 10 ** rng.uniform(-6, 6, size)
    replay = make_replay(-errors, alpha, size + 40)
    counts = np.bincount(
        np.concatenate([replay.sample_prioritized(128, 1, rng)[0] for _ in range(500)]), minlength=size
    )
    expected = 64_000 * errors**alpha / (errors**alpha).sum()
    assert np.all(np.abs(counts - expected) < 5 * np.sqrt(expected) + 2)


def test_each_stratum_is_drawn_once():
    indices, _ = make_replay(np.ones(128), 1).sample_prioritized(16, 1, np.random.default_rng(0))
    assert sorted(indices // 8) == list(range(16))


@pytest.mark.parametrize("point", [0.0, np.nextafter(1, 0)])
def test_an_extreme_draw_never_selects_an_empty_index(point):
    replay, extreme_rng = make_replay([1.0], 1, 200), SimpleNamespace(random=lambda count: np.full(count, point))
    for rng in np.random.default_rng(0).spawn(50):
        replay.set_priorities(np.arange(200), 10 ** rng.uniform(-6, 6, 200) * (rng.random(200) < 0.1))
        assert replay.priority.take(replay.sample_prioritized(7, 1, extreme_rng)[0]).all()


def test_weights_match_the_formula():
    errors = np.array([1.0, 4.0, 9.0])
    indices, weights = make_replay(errors, 0.5).sample_prioritized(12, 0.4, np.random.default_rng(0))
    expected = (3 * np.sqrt(errors) / 6) ** -0.4
    assert weights.numpy() == pytest.approx(expected[indices] / expected.max())


def test_new_transitions_get_the_maximum_priority():
    replay = make_replay(np.array([1.0, 1.0, 25.0]), 0.5, capacity=4)
    for episode_step in 0, 1:
        replay.add(make_time_step(1, episode_step=episode_step))
    assert replay.priority.take(range(4)) == pytest.approx([5, 0, 5, 0])


def test_a_large_batch_and_a_long_return_fit_a_small_buffer():
    run_directory = train(script, "CartPole-v1", batch_size=256, n_step=20, buffer_size=500, total_timesteps=800)
    assert read_result(run_directory)["updates"] == 150
