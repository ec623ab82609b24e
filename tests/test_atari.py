"""Atari preprocessing, and what it relies on in ALE."""

import gymnasium as gym
import numpy as np
import pytest
import rainbow_c51 as script
from helpers import SINGLE_AGENT, parametrize_scripts, read_episodes, read_scalars


def play(env_id, step_count, count=1, action=None, render=False, **flags):
    """Yield the environments and each TimeStep, under random actions or a constant one."""
    envs, rng = script.Environments(script.Args(env_id=env_id, **flags), None, count, render), np.random.default_rng(0)
    yield envs, envs.reset(rng)
    for _ in range(step_count):
        actions = rng.integers(len(envs.env.actions), size=count) if action is None else np.full(count, action)
        envs.send(actions, np.zeros(count, bool))
        yield envs, envs.receive()


def test_ales_frames_agree_with_gymnasiums():
    """Training uses ALE's preprocessing, and videos and load_agent use gymnasium's."""
    reference = gym.wrappers.AtariPreprocessing(gym.make("PongNoFrameskip-v4"), noop_max=0)
    envs = script.AtariVectorEnv("pong", 1, stack_num=1, noop_max=0, use_fire_reset=False)
    reference.reset(seed=0)
    envs.reset(seed=0)
    for action in np.random.default_rng(0).integers(6, size=100):
        frame, reward, *_ = reference.step(action)
        frames, rewards, *_ = envs.step(np.array([action]))
        assert np.abs(frames[0, 0] - frame.astype(int)).max() <= 1
        assert rewards[0] == reward


def test_an_agent_resizes_frames_as_training_does():
    small, large = (list(play("PongNoFrameskip-v4", 30, frame_size=size)) for size in (42, 84))
    for (envs, expected), (_, time_step) in zip(small, large, strict=True):
        assert np.array_equal(envs.env.encode(time_step.frame[0, ..., 0]), expected.frame[0])
    assert expected.frame.shape == (1, 42, 42, 1)


def test_a_resized_frame_shows_a_move_of_one_pixel():
    frames = np.zeros((2, 1, 84, 84), np.uint8)
    frames[0, 0, 40, 40] = frames[1, 0, 41, 40] = 255
    assert not np.array_equal(*script.resize_images(frames, 42))


@pytest.mark.parametrize(("env_id", "sticky"), [("PongNoFrameskip-v4", 0), ("Pong-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_a_step_is_four_frames_and_an_id_keeps_its_sticky_actions(env_id, sticky, monkeypatch):
    options, ale_vector = {}, script.AtariVectorEnv
    monkeypatch.setattr(script, "AtariVectorEnv", lambda **kwargs: options.update(kwargs) or ale_vector(**kwargs))
    ((envs, _),) = play(env_id, 0)
    first, second = (envs.envs.step(np.array([0]))[4]["episode_frame_number"] for _ in range(2))
    assert (second - first, options["repeat_action_probability"]) == (4, sticky)


def test_ram_is_a_vector_at_four_frames_a_step():
    _, (envs, time_step) = play("PongNoFrameskip-v4", 1, env_kwargs={"obs_type": "ram"})
    assert time_step.frame.shape == (1, 128)
    assert envs.envs.envs[0].unwrapped.ale.getEpisodeFrameNumber() == 4


@pytest.mark.parametrize(
    ("life_loss", "render", "terminal_count"), [(True, False, 5), (False, False, 1), (True, True, 5)]
)
def test_breakout_goes_through_its_lives_even_if_the_agent_never_serves(life_loss, render, terminal_count):
    lives, terminals = [], []
    for envs, time_step in play("BreakoutNoFrameskip-v4", 1000, action=0, render=render, life_loss=life_loss):
        lives.append(envs.lives[0])
        terminals.append(time_step.is_terminal[0])
        if envs.is_done[0]:
            break
    assert (list(dict.fromkeys(lives)), sum(terminals)) == ([5, 4, 3, 2, 1, 0], terminal_count)
    assert not render or envs.envs.render()[0].shape == (210, 160, 3)


def test_sticky_actions_drop_no_serve_and_replay_holds_the_presses():
    has_lost_life = np.zeros(2, bool)
    for envs, time_step in play("ALE/Breakout-v5", 600, count=2, action=0):
        assert (time_step.action[has_lost_life] == 1).all()
        assert envs.episode_step.max() < 200  # an unserved ball never ends its game
        has_lost_life = time_step.is_terminal & ~envs.is_done


def test_logged_scores_are_raw_whole_games():
    scores, rewards = [], set()
    for envs, time_step in play("SpaceInvadersNoFrameskip-v4", 1300, count=2):
        scores += envs.episode_return[envs.is_done].tolist()
        rewards |= set(time_step.reward)
    assert rewards == {0, 1}
    assert all(score % 5 == 0 for score in scores)
    assert 50 < np.mean(scores) < 400


def test_a_time_limit_is_followed_by_a_reset_and_is_not_terminal():
    time_steps = [time_step for _, time_step in play("ALE/Pong-v5", 25, max_episode_steps=20)]
    assert [time_step.episode_step[0] for time_step in time_steps] == [*range(21), *range(5)]
    assert not any(time_step.is_terminal[0] for time_step in time_steps)


@pytest.mark.parametrize("env_id", ["ALE/Backgammon-v5", "FreewayNoFrameskip-v4"])
def test_a_game_without_noop_or_fire_runs(env_id):
    assert np.ptp([time_step.frame for _, time_step in play(env_id, 50)], axis=0).any()


@parametrize_scripts(SINGLE_AGENT)
def test_training_gets_past_the_warm_up(script, tmp_path):
    preset = "paper" if script.ALGORITHM in ("dqn", "rainbow_c51") else "fast"
    flags = dict(total_timesteps=64, learning_starts=48, buffer_size=200, max_episode_steps=30, num_envs=1, threads=1)
    args = script.Args(env_id="PongNoFrameskip-v4", preset=preset, run_dir="run", eval_episodes=0, **flags)
    assert script.train(args)["updates"] == 16 // args.train_frequency
    assert read_scalars(tmp_path / "run")["losses/td_loss"][0][1] > 0
    assert [row["length"] for row in read_episodes(tmp_path / "run")] == [30, 30]
    assert script.load_agent("run/model.pt").q_values(np.zeros((3, 4, 84, 84), np.uint8)).shape == (3, 6)
