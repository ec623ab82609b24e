"""Time the scripts and Stable-Baselines3's DQN on the same work, in turn, and print the ratios.

Each speed is the median of three fresh processes, after the warm-up. Both programs use the GPU if there is one.
"""

import argparse
import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import numpy as np
import torch
from sources import ROOT
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack
from suites import CARTPOLE, PONG, Flags
from tables import Row, format_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

gym.register_envs(ale_py)
sys.path.append(str(ROOT / "algos"))

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MLP: Flags = dict(env_id=CARTPOLE, total_timesteps=41_000, num_envs=20, batch_size=128, train_frequency=10)
MLP |= dict(hidden_sizes=(120, 84), layer_norm=False, n_step=1, loss="huber", persistence=0)
CNN: Flags = dict(env_id=PONG, total_timesteps=4000, num_envs=16, batch_size=32, train_frequency=4, preset="paper")
PROGRAMS: list[tuple[str, Flags]] = [("dqn", {}), ("dqn_per", {}), ("rainbow_c51", {})]
PROGRAMS += [("rainbow_c51", dict(cuda_graphs=True))] if DEVICE == "cuda" else []
WORKLOADS = {"CartPole, MLP 120-84": (MLP, PROGRAMS[:1]), "Pong, paper preset": (CNN, PROGRAMS)}


def train_script(name: str, flags: Flags, callback: object = None) -> Any:
    """Return the run's result, with `events`, its TensorBoard log."""
    script = import_module(name)
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        result = script.train(script.Args(**flags, device=DEVICE, run_dir=directory), callback=callback)
        return result | dict(events=EventAccumulator(directory).Reload())


def time_script(name: str, flags: Flags) -> float:
    """Return the steps per second of an ordinary run, logging included, by the clock in its TensorBoard file."""
    result = train_script(name, flags | dict(learning_starts=800, start_e=0.01, end_e=0.01, eval_episodes=0))
    first, *_, last = result["events"].Scalars("charts/SPS")
    return (last.step - first.step) / (last.wall_time - first.wall_time)


def make_peer_envs(env_id: str, count: int) -> VecEnv:
    return VecFrameStack(make_atari_env(env_id, count), 4) if env_id == PONG else make_vec_env(env_id, count)


def make_peer(envs: VecEnv, net_arch: list[int] | None, **options: Any) -> DQN:
    """Without `net_arch`, the network is the convolutional one of the DQN paper."""
    policy = "MlpPolicy" if net_arch else "CnnPolicy"
    return DQN(policy, envs, policy_kwargs=dict(net_arch=net_arch), device=DEVICE, **options)


def time_peer(flags: Flags, thread_count: int) -> float:
    torch.set_num_threads(thread_count)
    frequency, num_envs = flags["train_frequency"], flags["num_envs"]
    options: Flags = dict(train_freq=max(1, frequency // num_envs), gradient_steps=max(1, num_envs // frequency))
    options |= dict(buffer_size=100_000, learning_starts=800, batch_size=flags["batch_size"], seed=1)
    options |= dict(exploration_initial_eps=0.01, exploration_final_eps=0.01)
    model = make_peer(make_peer_envs(flags["env_id"], num_envs), flags.get("hidden_sizes"), **options)
    first_step, start_time = model.learn(1000).num_timesteps, time.perf_counter()
    model.learn(flags["total_timesteps"] - first_step, reset_num_timesteps=False)
    return (model.num_timesteps - first_step) / (time.perf_counter() - start_time)


def call_in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def write_table(path: Path, rows: list[Row]) -> None:
    print(text := format_table(rows), flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{path}.md").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/speed"), help="the table's path, without .md")
    out, rows = parser.parse_args().out, list[Row]()
    core_count = (os.process_cpu_count() or 1) if DEVICE == "cpu" else 1
    thread_counts = {1, max(1, core_count // 2), core_count}  # the peer gets the best of these
    for title, (flags, programs) in WORKLOADS.items():
        calls = [partial(time_script, name, flags | extra) for name, extra in programs]
        calls += [partial(time_peer, flags, count) for count in thread_counts]
        # The programs alternate, so that a drift in the machine's speed affects them all.
        speeds = np.median([[call_in_new_process(call) for call in calls] for _ in range(3)], 0)
        peer_speed = speeds[len(programs) :].max()
        for (name, extra), speed in zip(programs, speeds, strict=False):
            row: Row = {"Workload": title, "Script": " ".join([name, *extra]), "Environments": flags["num_envs"]}
            row |= {"Steps/s": round(speed), "SB3's": round(peer_speed), "Ratio": f"{speed / peer_speed:.2f}"}
            rows.append(row)
        write_table(out, rows)


if __name__ == "__main__":
    main()
