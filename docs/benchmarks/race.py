"""Time each script's defaults, and Stable-Baselines3's DQN with RL Zoo's settings, until they reach a score.

The runs take turns, each in a fresh process. ENVS and SEEDS select among them. The clock stops during evaluations.
"""

import argparse
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from jobs import parse_settings
from speed import call_in_new_process, make_peer, make_peer_envs, train_script, write_table
from stable_baselines3.common.evaluation import evaluate_policy
from suites import CARTPOLE, LANDER, MAIN, PONG, Flags
from tables import Row

GOALS = {CARTPOLE: 475, "Acrobot-v1": -100, "MountainCar-v0": -110, LANDER: 200, PONG: 18}
EVAL_FREQUENCY, EVAL_EPISODES, PEER = 5000, 20, "SB3's DQN"

# The values of hyperparams/dqn.yml in RL Zoo 2.9.2, github.com/DLR-RM/rl-baselines3-zoo.
# fmt: off
ZOO_NAMES = ("total_timesteps", "learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma",
             "target_update_interval", "train_freq", "gradient_steps", "exploration_fraction", "exploration_final_eps")
ZOO_VALUES = {
    CARTPOLE:         (50_000,     2.3e-3, 64,  100_000, 1000,    0.99, 10,   256, 128, 0.16, 0.04),
    "Acrobot-v1":     (100_000,    6.3e-4, 128, 50_000,  0,       0.99, 250,  4,   -1,  0.12, 0.1),
    "MountainCar-v0": (120_000,    4e-3,   128, 10_000,  1000,    0.98, 600,  16,  8,   0.2,  0.07),
    LANDER:           (100_000,    6.3e-4, 128, 50_000,  0,       0.99, 250,  4,   -1,  0.12, 0.1),
    PONG:             (10_000_000, 1e-4,   32,  100_000, 100_000, 0.99, 1000, 4,   1,   0.1,  0.01),
}
# fmt: on


class Timing(NamedTuple):
    seconds: float
    has_reached_goal: bool


class Stopwatch:
    def __init__(self) -> None:
        self.start_time = time.perf_counter()

    def get_seconds(self) -> float:
        return time.perf_counter() - self.start_time

    @contextmanager
    def pause(self) -> Iterator[None]:
        pause_time = time.perf_counter()
        yield
        self.start_time += time.perf_counter() - pause_time


def race_script(name: str, env_id: str, seed: int, goal: float) -> Timing:
    """On Pong the score is the mean of 10 training games, and elsewhere that of a greedy evaluation."""
    script, stopwatch, timings = import_module(name), Stopwatch(), list[Timing]()

    def check_goal(_: int, scores: Flags) -> bool:
        timings.append(Timing(stopwatch.get_seconds(), scores["eval_return"] >= goal))
        return timings[-1].has_reached_goal

    with patch.object(script, "evaluate", stopwatch.pause()(script.evaluate)):
        if env_id == PONG:
            result = train_script(name, dict(env_id=env_id, seed=seed, target_return=goal, eval_episodes=0))
            return Timing(stopwatch.get_seconds(), result["steps"] < result["args"]["total_timesteps"])
        flags = dict(env_id=env_id, seed=seed, eval_frequency=EVAL_FREQUENCY, eval_episodes=EVAL_EPISODES)
        train_script(name, flags, check_goal)
    return next((timing for timing in timings if timing.has_reached_goal), timings[-1])


def race_peer(env_id: str, seed: int, goal: float, timeout: float) -> Timing:
    """The same for the peer, which also stops at `timeout` seconds, or at the end of RL Zoo's run."""
    stopwatch, options = Stopwatch(), dict(zip(ZOO_NAMES, ZOO_VALUES[env_id], strict=True))
    step_count, envs = int(options.pop("total_timesteps")), make_peer_envs(env_id, 1)
    model = make_peer(envs, seed=seed, net_arch=None if env_id == PONG else [256, 256], **options)
    has_reached_goal = False

    def should_continue(*_: object) -> bool:
        nonlocal has_reached_goal
        if env_id == PONG:
            returns = envs.env_method("get_episode_rewards")[0][-10:]
            has_reached_goal = len(returns) == 10 and sum(returns) / 10 >= goal
        elif model.num_timesteps % EVAL_FREQUENCY == 0:
            with stopwatch.pause():
                evaluation_envs = make_peer_envs(env_id, 1)
                evaluation_envs.seed(seed * step_count + model.num_timesteps)
                has_reached_goal = bool(np.mean(evaluate_policy(model, evaluation_envs, EVAL_EPISODES)[0]) >= goal)
        return not has_reached_goal and stopwatch.get_seconds() < timeout

    model.learn(step_count, should_continue)
    return Timing(stopwatch.get_seconds(), has_reached_goal)


def summarize_timings(env_id: str, timings: dict[str, list[Timing]]) -> Iterator[Row]:
    """A script's run that misses the goal counts as infinite. The peer's counts as its length, a lower bound."""
    peer_median = median(timing.seconds for timing in timings[PEER])
    is_lower_bound = peer_median < get_median_seconds(timings[PEER])
    for name, program_timings in timings.items():
        cells = [f"{'' if timing.has_reached_goal else 'over '}{timing.seconds:.1f}" for timing in program_timings]
        row: Row = {"Task": env_id, "Goal": GOALS[env_id], "Program": name, "Seconds by seed": ", ".join(cells)}
        if name == PEER:
            yield row | {"Median": f"{'over ' * is_lower_bound}{peer_median:.1f}", "Speedup": ""}
        elif (seconds := get_median_seconds(program_timings)) < math.inf:
            yield row | {
                "Median": f"{seconds:.1f}",
                "Speedup": f"{'over ' * is_lower_bound}{peer_median / seconds:.1f}",
            }
        else:
            yield row | {"Median": "not reached", "Speedup": ""}


def get_median_seconds(timings: list[Timing]) -> float:
    return median(timing.seconds if timing.has_reached_goal else math.inf for timing in timings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/race"), help="the table's path, without .md")
    out, settings, rows = parser.parse_args().out, parse_settings(os.environ), list[Row]()
    if unknown_ids := set(settings.env_ids) - GOALS.keys():
        parser.error(f"no goal for {', '.join(unknown_ids)}: ENVS takes {', '.join(GOALS)}")
    for env_id in settings.env_ids or GOALS:
        timings: dict[str, list[Timing]] = {name: [] for name in [*MAIN, PEER]}
        for seed in settings.seeds or ([1] if env_id == PONG else [1, 2, 3]):
            for name in MAIN:
                timings[name].append(call_in_new_process(race_script, name, env_id, seed, GOALS[env_id]))
            timeout = 10 * timings["rainbow_c51"][-1].seconds
            timings[PEER].append(call_in_new_process(race_peer, env_id, seed, GOALS[env_id], timeout))
        rows += summarize_timings(env_id, timings)
        write_table(out, rows)


if __name__ == "__main__":
    main()
