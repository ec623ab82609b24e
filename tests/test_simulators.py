"""Environments with state outside themselves: processes, global generators and the working directory."""

import os
import tempfile
from pathlib import Path

import dqn
import gymnasium as gym
import pytest
from helpers import load_agent, read_checkpoint, read_episodes, read_result, start_process, train
from toy_envs import Chain, Cue


def read_returns(run_directory):
    return [row["return"] for row in read_episodes(run_directory)]


def test_workers_have_distinct_and_reproducible_global_generators():
    first, second = (train(dqn, "GlobalRandomEnv", processes=True, total_timesteps=100) for _ in range(2))
    assert read_returns(first) == read_returns(second)
    assert len(set(read_returns(first))) == 100


def test_evaluation_does_not_rewind_the_global_generators():
    flags = dict(total_timesteps=200, eval_episodes=2)
    plain, evaluated = (train(dqn, "GlobalRandomEnv", dict(reseed=True), eval_frequency=n, **flags) for n in (0, 40))
    assert read_returns(plain) == read_returns(evaluated)
    assert len(set(read_returns(plain))) == 200


def test_a_worker_can_build_an_id_registered_at_run_time_and_start_a_process():
    gym.register("ChildProcess-v0", "toy_envs:ChildProcessEnv", kwargs=dict(parent_id=os.getpid()))
    run_directory = train(dqn, "ChildProcess-v0", processes=True, num_envs=2, total_timesteps=8)
    assert read_returns(run_directory) == [1] * 8


@pytest.mark.parametrize("flags", [dict(eval_frequency=0), dict(eval_frequency=10, processes=True)])
def test_a_simulator_that_allows_one_instance_trains_and_is_evaluated(flags):
    run_directory = train(dqn, "SingletonEnv", num_envs=1, total_timesteps=20, eval_episodes=2, **flags)
    assert read_result(run_directory)["eval_return"] == 1


def test_a_simulators_exception_keeps_its_traceback_and_every_step():
    with pytest.raises(FileNotFoundError, match="simulator failure"):
        train(dqn, "FailingEnv", dict(failure="exception"), run_dir="run")
    assert read_checkpoint(Path("run"))["step"] == len(read_episodes(Path("run"))) == 200


@pytest.mark.parametrize("failure", ["exception", "crash"])
def test_a_failed_worker_ends_the_run_and_keeps_every_step(failure):
    flags = "--env-id toy_envs:FailingEnv --processes --num-envs 2 --run-dir run --env-kwargs".split()
    process = start_process(dqn, *flags, dict(failure=failure))
    process.join(100)
    assert process.exitcode == 1
    assert read_checkpoint(Path("run"))["step"] == 100


class DirectoryChangingEnv(Chain):
    def reset(self, seed=None, options=None):
        os.chdir(tempfile.mkdtemp(dir=self.parent))
        return super().reset(seed=seed)


def test_an_environment_may_change_the_working_directory(tmp_path):
    DirectoryChangingEnv.parent = tmp_path
    train(dqn, DirectoryChangingEnv, total_timesteps=8, eval_episodes=1, run_dir="run")
    assert read_result(tmp_path / "run")["steps"] == 8


def test_a_module_in_the_working_directory_is_found():
    Path("my_task.py").write_text("import gymnasium\ngymnasium.register('Mine-v0', 'toy_envs:Chain')")
    run_directory = train(dqn, "my_task:Mine-v0", dict(rewards=[7]), total_timesteps=8, eval_episodes=1)
    assert read_result(run_directory)["eval_return"] == 7


def test_a_run_on_env_fn_opens_and_resumes_only_with_the_function():
    run_directory = train(dqn, Cue, total_timesteps=440)
    with pytest.raises(dqn.UsageError, match="env_fn"):
        load_agent(dqn, run_directory)
    assert dqn.load_agent(run_directory / "model.pt", Cue).act(Cue().cues).tolist() == [-1, 1]
    assert dqn.train(dqn.make_args(resume=run_directory, total_timesteps=480), Cue)["steps"] == 480
