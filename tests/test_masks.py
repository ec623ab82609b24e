"""Action masks are applied wherever an action is selected. MaskedEnv fails an assertion at an illegal one."""

import dqn
import numpy as np
import pytest
import rainbow_multi_agent
from helpers import (
    SINGLE_AGENT,
    load_agent,
    parametrize_scripts,
    read_checkpoint,
    read_result,
    read_weights,
    select_flags,
    train,
)
from multi_agent_envs import SingleAgentEnv
from toy_envs import MaskedEnv


@parametrize_scripts(SINGLE_AGENT)
def test_the_target_takes_only_legal_actions(script):
    """The state is hidden, so only the mask keeps the first state's 19 out of the second state's target."""
    flags = select_flags(script, n_atoms=31, v_min=0, v_max=100, end_e=0.5, max_episode_steps=2, total_timesteps=1600)
    run_directory = train(script, "MaskedEnv", dict(hides_state=True), eval_episodes=2, eval_epsilon=0.5, **flags)
    safe, rewarded = load_agent(script, run_directory).q_values([np.float32([0])])[0]
    assert rewarded == pytest.approx(10 + 0.9 * safe, abs=1)
    assert safe < 11


@pytest.mark.parametrize("source", ["info", "method", "observation"])
def test_each_source_is_read_and_the_agent_takes_a_mask(source):
    agent = load_agent(dqn, train(dqn, "MaskedEnv", dict(source=source), max_episode_steps=2, total_timesteps=500))
    observation, _ = MaskedEnv(source).reset()
    assert agent.act([observation] * 2, mask=[[1, 1], [1, 0]]).tolist() == [1, 0]
    if source == "observation":
        assert agent.act([{"action_mask": mask} for mask in np.eye(2, dtype=np.int8)]).tolist() == [0, 1]


def test_the_last_state_may_allow_no_action():
    assert read_weights(train(dqn, "MaskedEnv", dict(ends_without_actions=True), total_timesteps=400)).abs().max() < 1e3


@pytest.mark.parametrize("source", ["info", "observation"])
def test_the_multi_agent_script_applies_masks(source):
    flags = dict(total_timesteps=300, max_episode_steps=3, eval_episodes=1)
    run_directory = train(rainbow_multi_agent, lambda: SingleAgentEnv(MaskedEnv(source)), **flags)
    assert read_result(run_directory)["eval_return"] in (2, 12)
    assert not read_checkpoint(run_directory)["replay/solo"]["action_mask"].all()


def test_exploration_is_uniform_over_legal_actions():
    zeros = np.zeros(4000, int)
    last = dqn.TimeStep(None, np.tile([True, False, True], (4000, 1)), None, zeros, zeros > 0, None, None)
    action, _ = dqn.select_actions(np.zeros((4000, 3)), last, 1, 0, np.random.default_rng(0))
    assert np.bincount(action) / 4000 == pytest.approx([0.5, 0, 0.5], abs=0.03)


def test_a_mask_per_dimension_is_refused_and_learned_through_the_wrapper():
    with pytest.raises(dqn.UsageError, match="flatten_actions"):
        train(dqn, "PerDimensionMaskEnv")
    env_kwargs = dict(env_id="toy_envs:PerDimensionMaskEnv")
    run_directory = train(
        dqn, "docs.examples.flatten_actions:make_env", env_kwargs, total_timesteps=800, eval_episodes=2
    )
    assert read_result(run_directory)["eval_return"] == 1
