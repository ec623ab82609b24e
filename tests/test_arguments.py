"""Flags as people type them, presets, and the help."""

import dataclasses
import re
from types import SimpleNamespace

import dqn
import dqn_per
import numpy as np
import pytest
import rainbow_c51 as script
import torch
from helpers import SCRIPTS, SINGLE_AGENT, load_agent, make_model, parametrize_scripts, parse_args, train


@parametrize_scripts(SCRIPTS)
def test_args_is_a_dataclass_whose_counts_may_be_written_as_floats(script):
    args = parse_args(script, ["--total_timesteps", "1e6"])
    assert (args.total_timesteps, type(args.total_timesteps)) == (1_000_000, int)
    assert dataclasses.replace(args, seed=2) == script.Args(total_timesteps=1e6, seed=2)


def test_python_values_may_be_floats_and_numpy_scalars(tmp_path):
    flags = dict(total_timesteps=1.6e1, seed=np.int64(3), hidden_sizes=[np.int64(8)], dueling=np.False_)
    result = script.train(script.make_args(**flags, eval_episodes=1.0, run_dir=tmp_path / "run"))
    assert (result["steps"], result["args"]["hidden_sizes"]) == (16, [8])
    assert script.load_agent("run/model.pt").args.seed == 3


def test_env_kwargs_take_python_spelling_and_keep_tuples():
    args = parse_args(dqn, ["--env-id", "toy_envs:Chain", "--env-kwargs", "{'rewards': (1, 2), 'loop': True}"])
    assert load_agent(dqn, train(dqn, args.env_id, args.env_kwargs, total_timesteps=4)).env.unwrapped.rewards == (1, 2)


@parametrize_scripts(SINGLE_AGENT)
def test_python_and_the_command_line_apply_the_same_preset(script):
    args = script.Args(env_id="PongNoFrameskip-v4", preset="paper", gamma=0.5)
    assert args == parse_args(script, "--env-id PongNoFrameskip-v4 --preset paper --gamma 0.5".split())
    assert (args.frame_stack, args.frame_size, args.total_timesteps, args.gamma) == (4, 84, 50_000_000, 0.5)


def test_a_flag_wins_even_if_it_equals_the_default_in_args():
    assert parse_args(script, "--env-id ALE/Pong-v5 --batch-size 128 --no-clip-rewards".split()).batch_size == 128
    assert not script.Args(env_id="ALE/Pong-v5", clip_rewards=False).clip_rewards


@parametrize_scripts(SCRIPTS)
def test_no_default_depends_on_the_length_of_the_run(script):
    assert dataclasses.replace(script.Args(total_timesteps=1000), total_timesteps=10**7) == script.Args(
        total_timesteps=10**7
    )


@pytest.mark.parametrize(
    ("words", "batch_size"),
    [("--n-step 3", 128), ("--env-id ALE/Pong-v5", 64), ("--env-id ALE/Pong-v5 --preset paper", 32)],
)
def test_help_shows_the_defaults_that_the_run_will_use(words, batch_size, capsys):
    with pytest.raises(SystemExit):
        parse_args(script, [*words.split(), "--help"])
    shown = re.search(r"--batch-size.*?default:\s+([\d.]+)", capsys.readouterr().out, re.DOTALL)
    assert float(shown[1]) == parse_args(script, words.split()).batch_size == batch_size


def test_the_paper_presets_follow_their_sources():
    paper = dict(env_id="ALE/Pong-v5", preset="paper")
    args = dqn_per.Args(**paper)
    assert (args.target_network_frequency, args.end_e, args.eval_epsilon) == (30_000, 0.01, 0.01)
    args = script.Args(**paper, noisy=False)
    assert (args.gamma, args.shift) == (0.99, 0)
    runs = (SimpleNamespace(step=frames // 4, progress=frames / 200e6) for frames in (240_000, 250_000))
    before, after = (script.get_schedules(args, run)[0] for run in runs)
    assert before > after == pytest.approx(0.01)
    args = script.Args(**paper | dict(preset="data-efficient"))
    assert (args.total_timesteps, args.n_step, args.frame_stack, args.v_max) == (100_000, 20, 4, 10)


def test_outside_atari_the_paper_preset_is_the_textbook_algorithm():
    args, model = make_model(dqn, preset="paper")
    assert (args.n_step, args.persistence, args.anneal_lr, args.learning_starts) == (1, 0, False, 2000)
    x = 100 * torch.randn(3, 4)
    assert model(x[:, None]).equal(model.network(x))
    assert not any(isinstance(layer, torch.nn.LayerNorm) for layer in model.modules())


@pytest.mark.parametrize("env_id", ["CartPole-v1", "ALE/Pong-v5"])
def test_dqn_and_dqn_per_differ_only_in_prioritization(env_id):
    assert (
        vars(dqn.Args(env_id=env_id, exp_name="a")).items() <= vars(dqn_per.Args(env_id=env_id, exp_name="a")).items()
    )


@pytest.mark.parametrize("preset", ["fast", "paper", "data-efficient"])
def test_epsilon_explores_when_noise_is_off(preset):
    args = script.Args(env_id="ALE/Pong-v5", preset=preset, noisy=False)
    assert (args.start_e, args.end_e) == (1, 0.01)
    assert script.Args(preset=preset, noisy=False, end_e=0.2).end_e == 0.2
