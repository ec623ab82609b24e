"""Trained Q-values against values computed by hand, with gamma 0.9."""

import actor_critic
import dqn
import expected_sarsa_softmax as sarsa
import gymnasium as gym
import numpy as np
import pytest
import rainbow_c51
from helpers import (
    SINGLE_AGENT,
    get_flag_names,
    get_scripts_with_flag,
    load_agent,
    parametrize_scripts,
    read_episodes,
    read_weights,
    select_flags,
    train,
)

from docs.examples.chain import chain_views


def get_q_values(script, run_directory, state_count=1, image=False):
    return load_agent(script, run_directory).q_values(chain_views(state_count, image))


def assert_time_limit_is_not_terminal(script, num_envs, n_step, image):
    flags = dict(num_envs=num_envs, n_step=n_step, max_episode_steps=3, total_timesteps=2000, batch_size=16)
    chain = dict(rewards=[0, 1], loop=True, image=image)
    run_directory = train(script, "Chain", chain, **flags, **select_flags(script, v_min=0, v_max=12))
    assert get_q_values(script, run_directory, 2, image) == pytest.approx(np.array([[9, 9], [10, 10]]), abs=0.25)


@parametrize_scripts(SINGLE_AGENT)
def test_a_time_limit_is_not_terminal(script):
    assert_time_limit_is_not_terminal(script, num_envs=4, n_step=3, image=False)


@pytest.mark.parametrize(("num_envs", "n_step", "image"), [(1, 1, False), (4, 1, True), (1, 3, True)])
def test_a_time_limit_is_not_terminal_in_any_layout(num_envs, n_step, image):
    assert_time_limit_is_not_terminal(dqn, num_envs, n_step, image)


@pytest.mark.parametrize(("limit", "n_step"), [(2, 5), (5, 3), (1000, 1)])
def test_a_short_return_is_discounted_by_its_length(limit, n_step):
    run_directory = train(dqn, "Chain", dict(loop=True), max_episode_steps=limit, n_step=n_step, total_timesteps=2000)
    assert get_q_values(dqn, run_directory) == pytest.approx(10, abs=0.25)


@parametrize_scripts(SINGLE_AGENT)
def test_the_last_steps_of_an_episode_are_learned(script):
    run_directory = train(script, "Chain", dict(rewards=[1, 1, 1]), n_step=5)
    expected = np.array([[2.71] * 2, [1.9] * 2, [1] * 2])
    assert get_q_values(script, run_directory, 3) == pytest.approx(expected, abs=0.06)
    assert [(row["return"], row["length"]) for row in read_episodes(run_directory)] == [(3, 3)] * 400


@pytest.mark.parametrize("image", [False, True])
def test_an_environment_may_reuse_its_array(image):
    chain, flags = dict(rewards=[1, 2, 3], image=image), dict(total_timesteps=300, max_episode_steps=2)
    copying, reusing = (read_weights(train(dqn, env, chain, **flags)) for env in ("Chain", "ArrayReusingEnv"))
    assert copying.equal(reusing)


@parametrize_scripts(SINGLE_AGENT)
def test_the_bootstrap_comes_from_the_target_network(script):
    """A target that is never synced stays near 0, so Q stays near one step's reward and far from 10."""
    flags = dict(total_timesteps=600, target_network_frequency=10**6, **select_flags(script, v_min=-12, v_max=12))
    assert get_q_values(script, train(script, "Chain", dict(loop=True), **flags)).max() < 3


@pytest.mark.parametrize(
    ("script", "flags", "expected"),
    [(dqn, {}, 0.9), (sarsa, dict(temperature=0.5), 0.793), (actor_critic, dict(entropy_coef=0.5), 0.793)],
)
def test_the_target_uses_the_policy(script, flags, expected):
    run_directory = train(script, "Chain", dict(rewards=[0, [0, 1]]), calibrate=False, **flags)
    assert get_q_values(script, run_directory) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("script", "flag"), [(sarsa, "temperature"), (actor_critic, "entropy_coef")])
def test_an_n_step_return_estimates_the_policys_value(script, flag):
    """Following the most probable action, and bootstrapping otherwise, would give 0.887."""
    flags = dict(n_step=2, cut_returns=True, start_e=0.5, end_e=0.5, total_timesteps=3000, buffer_size=2400)
    run_directory = train(script, "Chain", dict(rewards=[0, [0, 1]]), calibrate=False, **flags, **{flag: 0.5})
    assert get_q_values(script, run_directory).mean() == pytest.approx(0.793, abs=0.04)


def test_a_cold_softmax_of_large_values_is_finite():
    run_directory = train(sarsa, "Chain", dict(rewards=[1000]), temperature=1e-4, total_timesteps=800)
    assert get_q_values(sarsa, run_directory).max() == pytest.approx(1000, rel=0.02)


@pytest.mark.parametrize(("reward", "expected"), [(2, 2), (10, 10), (50, 10), (-10, -10)])
def test_a_given_support_is_used_as_given(reward, expected):
    flags = dict(v_min=-10, v_max=10, end_e=1, total_timesteps=800, learning_rate=0.02)
    run_directory = train(rainbow_c51, "Chain", dict(rewards=[reward]), **flags)
    assert get_q_values(rainbow_c51, run_directory) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("reward", [-300, 0.001])
def test_the_default_support_grows_to_cover_returns_that_no_episode_shows(reward):
    flags = dict(max_episode_steps=2, total_timesteps=8000, train_frequency=16, target_network_frequency=48, n_step=3)
    run_directory = train(rainbow_c51, "Chain", dict(rewards=[reward], loop=True), num_envs=16, **flags)
    assert get_q_values(rainbow_c51, run_directory) == pytest.approx(10 * reward, rel=0.04)


@parametrize_scripts(get_scripts_with_flag("prioritized_replay_beta"))
@pytest.mark.parametrize(("beta", "expected"), [(1, 0.1), (0, 0.25)])
def test_importance_weights_correct_the_bias(script, beta, expected):
    flags = dict(prioritized_replay_alpha=1, prioritized_replay_beta=beta, prioritized_replay_beta_fraction=0)
    flags |= select_flags(script, distributional=False, noisy=False, start_e=1, end_e=1, learning_starts=2000)
    run_directory = train(script, "BernoulliEnv", total_timesteps=3600, batch_size=256, buffer_size=10_000, **flags)
    assert get_q_values(script, run_directory).mean() == pytest.approx(expected, abs=0.035)


@parametrize_scripts(SINGLE_AGENT)
@pytest.mark.parametrize("rewards", [[1e-6, 2e-6], [-1000, -2000]])
def test_the_defaults_work_at_any_reward_scale(script, rewards):
    flags = dict(env_kwargs=dict(rewards=[rewards]), total_timesteps=1500, learning_starts=300)
    assert script.train(script.Args(env_id="toy_envs:Chain", **flags))["eval_return"] == pytest.approx(max(rewards))


class TollEnv(gym.Env):
    """Five states in a row. A step has reward 1, and advances with probability 0.8; action 1 also costs 50."""

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state += self.np_random.random() < 0.8
        return min(self.state, 4), 1 - 50 * action, self.state == 5, False, {}


@pytest.mark.slow
@parametrize_scripts([script for script in SINGLE_AGENT if "curiosity" not in get_flag_names(script)])
def test_a_default_run_converges_to_the_values_of_its_rule(script):
    """The cost is hundreds of temperatures, so the softmax policies' values are the greedy policy's."""
    args, values = script.Args(run_dir="run"), [0.0]
    for _ in range(5):
        values.insert(0, (1 + 0.8 * args.gamma * values[0]) / (1 - 0.2 * args.gamma))
    script.train(args, TollEnv)
    q_values = script.load_agent("run/model.pt", TollEnv).q_values(range(5))
    assert q_values == pytest.approx(np.array(values[:5])[:, None] - [0, 50], rel=0.05)
