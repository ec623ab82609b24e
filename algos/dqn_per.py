# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "gymnasium[atari]>=1.4", "numpy>=2.0",
#     "tensorboard>=2.20", "torch>=2.11", "tqdm>=4.66", "tyro>=1.0",
# ]
# ///
"""DQN with prioritized replay: transitions with a large TD error are replayed more often.

With Q' the target network, R the n-step reward and d the discount (gamma^k after k steps, 0 after a terminal):

    y    = R + d max_a Q'(s', a)
    loss = w (y - Q(s, a))^2
    P    ~ (|y - Q(s, a)| + eps)^alpha is the chance of a draw, and w ~ P^-beta undoes its bias

Schaul et al. 2016, "Prioritized Experience Replay", arXiv:1511.05952.

    python dqn_per.py --env-id PongNoFrameskip-v4
    python dqn_per.py --env-id CartPole-v1 --prioritized-replay-alpha 0.7 --run-dir runs/cartpole
    python dqn_per.py --evaluate runs/cartpole/model.pt

Shapes: B batch, E environments, S stacked frames, A actions. A frame is (D,) or (H, W, C).
"""

import copy
import importlib.metadata
import importlib.util
import json
import math
import os
import platform
import random
import re
import shlex
import signal
import sqlite3
import sys
import textwrap
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple, get_args, get_origin

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from ale_py.vector_env import AtariVectorEnv
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils.tensorboard import summary
from tqdm import tqdm

# ---- Settings ----

ALGORITHM = "dqn_per"

# Numbers with their lowest and highest allowed values.
Count = Annotated[int, 1, math.inf]
Whole = Annotated[int, 0, math.inf]
Share = Annotated[float, 0, 1]
Amount = Annotated[float, 0, math.inf]
Positive = Annotated[float, 1e-30, math.inf]


@dataclass
class Args:
    """Train prioritized DQN. On Atari, and under a preset, the mappings below Args replace some defaults."""

    env_id: str = "CartPole-v1"  # a gymnasium id, module:Name-v0 or module:Class
    env_kwargs: str = "{}"  # arguments for the environment, as a JSON object
    preset: Literal["fast", "paper"] = "fast"  # the recipe; flags that you give override it
    seed: Whole = 1  # seed of the weights, the environments and the sampling
    total_timesteps: Count = 200_000  # agent steps, summed over environments
    num_envs: Count = 8  # environments that step together

    prioritized_replay_alpha: Share = 0.5  # how much priorities count; 0 is uniform
    prioritized_replay_beta: Share = 0.5  # how much of their bias is undone at first
    prioritized_replay_beta_fraction: Share = 1.0  # share of the run over which beta rises to 1; 0 holds it
    prioritized_replay_eps: Positive = 1e-6  # added to each error, so that every transition can be drawn

    gamma: Share = 0.995  # discount a step
    n_step: Count = 8  # rewards summed before bootstrapping
    loss: Literal["mse", "huber"] = "mse"  # penalty on the TD error
    learning_rate: Positive = 3e-3  # the optimiser's step size at first
    anneal_lr: bool = True  # lower it linearly to a fiftieth over the run
    adam_betas: Annotated[tuple[float, float], 0, 0.999999] = (0.9, 0.999)  # decay of the optimiser's two averages
    adam_eps: Positive = 1e-8  # added to the optimiser's denominator
    max_grad_norm: Amount = 0.0  # clip the gradient to this norm; 0 is off
    batch_size: Count = 128  # transitions an update
    buffer_size: Count = 100_000  # frames kept for replay
    learning_starts: Whole = 2_000  # random steps before the first update
    train_frequency: Count = 8  # steps between updates
    target_network_frequency: Count = 1_000  # steps between target syncs
    tau: Annotated[float, 1e-30, 1] = 1.0  # how far a sync moves the target; 1 copies
    start_e: Share = 1.0  # epsilon, the chance of a random action, at first
    end_e: Share = 0.01  # epsilon at last
    exploration_fraction: Share = 0.1  # share of the run over which epsilon falls
    epsilon_decay: Literal["linear", "exponential"] = "linear"  # the shape of that fall

    hidden_sizes: Annotated[tuple[int, ...], 1, math.inf] = (128, 128)  # widths of the dense layers
    convolutions: Annotated[tuple[int, ...], 1, math.inf] = (16, 4, 2, 32, 4, 2, 32, 3, 2)  # channels kernel stride ...
    layer_norm: bool = True  # normalise the hidden layers
    calibrate: bool = True  # scale inputs and values by what the warm-up saw
    output_scale: Positive = 1.0  # a scalar Q is the last layer's output times this; less makes Q steadier but slower
    frame_size: Annotated[int, 25, math.inf] = 42  # images of more than 24 pixels a side are resized to this
    frame_stack: Count = 1  # frames in an observation
    action_bins: Count = 5  # choices in each dimension of a Box action
    max_episode_steps: Whole = 0  # a time limit; 0 keeps the environment's own
    clip_rewards: bool = False  # learn from the sign of each reward
    life_loss: bool = True  # on Atari, learn as if a lost life ended the game

    target_return: float | None = None  # stop once the last 10 training episodes average this
    total_episodes: Whole = 0  # stop after this many episodes; 0 is off
    eval_frequency: Whole = 50_000  # steps between evaluations; 0 evaluates at the end only
    eval_episodes: Whole = 20  # episodes an evaluation; 0 is off
    eval_epsilon: Share = 0.0  # the chance of a random action in evaluation
    render: bool = False  # show evaluation episodes in a window
    capture_video: bool = False  # record evaluation episodes as MP4
    keep_models: bool = False  # save the model at every evaluation
    exp_name: str = Path(__file__).stem  # the experiment's name
    run_dir: str | None = None  # where the run is written; by default a new folder in runs/
    checkpoint_interval: Amount = 600.0  # seconds between checkpoints
    resume: str | None = None  # go on with the run in this folder
    load_model: str | None = None  # start a new run from this model's weights and settings
    evaluate: str | None = None  # play this model and train nothing
    device: str = "auto"  # auto, cpu, cuda, cuda:N or mps
    threads: Whole = 1  # CPU threads for torch; 0 lets torch choose
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the project there
    wandb_entity: str | None = None  # the team or user there


# fmt: off
ATARI: dict[str, Any] = dict(
    num_envs=16, train_frequency=16, batch_size=32,  # one update takes about as long as the emulation beside it
    total_timesteps=400_000, gamma=0.97, learning_rate=1e-3, learning_starts=6_000, exploration_fraction=0.075,
    target_network_frequency=640, frame_stack=4, clip_rewards=True, eval_frequency=0, eval_episodes=10,
    eval_epsilon=0.001, n_step=5, output_scale=0.03, hidden_sizes=(256,), end_e=0.001,
    prioritized_replay_beta_fraction=0.0,
)
PAPER: dict[str, Any] = dict(
    total_timesteps=50_000_000, num_envs=16, gamma=0.99, n_step=1, batch_size=32, train_frequency=4, loss="huber",
    learning_starts=50_000, target_network_frequency=10_000, buffer_size=1_000_000, anneal_lr=False, adam_eps=1.5e-4,
    frame_size=84, convolutions=(32, 8, 4, 64, 4, 2, 64, 3, 1), hidden_sizes=(512,), layer_norm=False, calibrate=False,
    output_scale=1.0, eval_frequency=250_000, eval_epsilon=0.05, threads=0, end_e=0.1, exploration_fraction=0.02,
    learning_rate=6.25e-5,
    prioritized_replay_alpha=0.6, prioritized_replay_beta=0.4, prioritized_replay_beta_fraction=1.0,
)
# fmt: on


def recipe(args: Args) -> dict[str, Any]:
    """The settings that replace Args' defaults for this environment and preset."""
    return (ATARI if is_atari(args) else {}) | (PAPER if args.preset == "paper" else {})


# ---- Network ----


class Encoder(nn.Module):
    """Standardise stacked frames and turn them into features, through all the hidden layers but the last."""

    mean: Tensor
    std: Tensor

    def __init__(self, args: Args, frame: np.ndarray) -> None:
        super().__init__()
        *image, width = frame.shape
        width *= args.frame_stack
        self.register_buffer("mean", torch.zeros(*image, width))
        self.register_buffer("std", torch.full(() if image else (width,), 255.0 if frame.dtype == np.uint8 else 1.0))
        norm = nn.LayerNorm if args.layer_norm else nn.Identity
        self.layers = nn.Sequential()
        if image:
            sizes = args.convolutions if image[0] == args.frame_size else (16, 3, 1)  # one layer for a tiny image
            with blame(f"--convolutions {sizes} do not fit an image of {image}", ValueError, RuntimeError):
                for channels, kernel, stride in zip(sizes[::3], sizes[1::3], sizes[2::3], strict=True):
                    self.layers.extend([nn.Conv2d(width, channels, kernel, stride), nn.ReLU(inplace=True)])
                    width = channels
                width = self.layers(self.mean.permute(2, 0, 1)).numel()
            self.layers.extend([nn.Flatten(), norm(width)])
            self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        for size in args.hidden_sizes[:-1]:
            self.layers.extend([nn.Linear(width, size), norm(size), nn.ReLU()])
            width = size
        self.width = width

    def forward(self, obs: Tensor) -> Tensor:  # (B, S, *frame) to (B, width)
        x = torch.cat(obs.unbind(1), dim=-1).float().sub_(self.mean).div_(self.std)
        return self.layers(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)


class Network(nn.Module):
    """Q(s, a) for every action at once."""

    scale: Tensor

    def __init__(self, args: Args, frame: np.ndarray, n_actions: int) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.register_buffer("scale", torch.tensor(float(args.output_scale)))  # times a typical reward, once calibrated
        self.encoder = Encoder(args, frame)
        self.head = head(args, self.encoder.width, n_actions)

    def forward(self, obs: Tensor) -> Tensor:  # (B, A)
        return self.head(self.encoder(obs)) * self.scale

    q_values = forward

    def greedy(self, obs: Tensor) -> Tensor:  # (B,)
        return self(obs).argmax(1)


def head(args: Args, inputs: int, outputs: int, linear: Callable[[int, int], nn.Module] = nn.Linear) -> nn.Module:
    """The last hidden layer and the output."""
    size = args.hidden_sizes[-1]
    norm = nn.LayerNorm if args.layer_norm else nn.Identity
    return nn.Sequential(linear(inputs, size), norm(size), nn.ReLU(), linear(size, outputs))


# ---- Policy and loss ----


def q_learning_error(q: Tensor, action: Tensor, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """y - Q(s, a) for each transition, from Q(s, .) and Q'(s', .), both (B, A)."""
    y = reward + discount * next_q.amax(1)  # R + d max_a Q'(s', a)  (B,)
    return y - q.gather(1, action[:, None])[:, 0]  # (B,)


def td_loss(error: Tensor, kind: str) -> Tensor:
    """The squared or Huber penalty on each TD error: (B,) to (B,)."""
    return error.square() if kind == "mse" else F.huber_loss(error, torch.zeros_like(error), reduction="none")


@torch.no_grad()
def epsilon_greedy(network: Network, obs: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """For each environment, a random action with probability epsilon and otherwise the best one."""
    actions = rng.integers(network.n_actions, size=len(obs))
    if epsilon < 1:
        best = network.greedy(torch.as_tensor(obs, device=network.scale.device)).cpu().numpy()
        actions = np.where(rng.random(len(obs)) < epsilon, actions, best)
    return actions


# ---- Training ----


def train(args: Args) -> dict[str, Any]:
    """Train, write the run's folder, and return what result.json holds."""
    with Run(args) as run, closing(Envs(args, args.num_envs)) as envs:
        online = Network(args, envs.frame, envs.n_actions).to(run.device)
        target = copy.deepcopy(online)
        optimizer = torch.optim.Adam(
            online.parameters(), args.learning_rate, args.adam_betas, args.adam_eps, fused=True
        )
        replay = Replay(args, envs.frame, args.num_envs, run.device, run.rng)
        priorities = Priorities(args, replay)
        run.start(online, target, optimizer=optimizer, replay=replay, priorities=priorities)

        envs.reset(run.new_seed())
        envs.send(epsilon_greedy(online, envs.obs, epsilon_at(args, run), run.rng))
        while run.going():
            # Step and store.
            step = envs.receive()
            priorities.admit(replay.add(step))
            learning_steps = run.count(len(step.action), envs.finished)

            # Act. Atari's emulators work on these actions while we learn.
            epsilon = epsilon_at(args, run)
            envs.send(epsilon_greedy(online, envs.obs, epsilon, run.rng))

            for t in learning_steps:
                if t == args.learning_starts + 1:
                    calibrate(args, replay, online, target)

                # Learn.
                if t % args.train_frequency == 0:
                    beta = beta_at(args, run)
                    slots = priorities.draw(args.batch_size)
                    obs, action, reward, discount, next_obs = replay.batch(slots, args.n_step)
                    with torch.no_grad():
                        next_q = target(next_obs)
                    q = online(obs)
                    error = q_learning_error(q, action, reward, discount, next_q)
                    loss = (priorities.weights(slots, beta) * td_loss(error, args.loss)).mean()
                    priorities.update(slots, error)
                    run.descend(optimizer, loss)
                    run.note({"losses/td_loss": loss, "losses/q_values": q, "charts/beta": beta})

                # Sync the target.
                if t % args.target_network_frequency == 0:
                    sync(target, online, args.tau)
            run.note({"charts/epsilon": epsilon})
        return run.finish()


def epsilon_at(args: Args, run: "Run") -> float:
    """1 in the warm-up, then from start_e to end_e."""
    if run.step < args.learning_starts:
        return 1.0
    done = run.progress(args.exploration_fraction)
    left = 1 - done if args.epsilon_decay == "linear" else (100 ** (1 - done) - 1) / 99
    return args.end_e + (args.start_e - args.end_e) * left


def beta_at(args: Args, run: "Run") -> float:
    """The importance weights' exponent: from its first value to 1, or held."""
    first, fraction = args.prioritized_replay_beta, args.prioritized_replay_beta_fraction
    return first + (1 - first) * run.progress(fraction) if fraction else first


@torch.no_grad()
def sync(target: nn.Module, online: nn.Module, tau: float) -> None:
    """theta' += tau (theta - theta')."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.lerp_(new, tau)


def calibrate(args: Args, replay: "Replay", *networks: Network) -> None:
    """Centre and scale the networks' inputs by the warm-up's frames, and scale their outputs by its rewards."""
    if not args.calibrate or args.load_model:
        return
    frames = torch.as_tensor(replay.frames[replay.draw(1024)]).float()
    mean, variance = frames.mean(0), frames.var(0)
    std = variance.mean().sqrt() if frames.ndim == 4 else variance.sqrt().tile(args.frame_stack)  # one number an image
    rewards = replay.reward[replay.reward != 0].astype(float)
    for network in networks:
        network.encoder.mean.copy_(mean.tile(args.frame_stack))
        network.encoder.std.copy_(std.where(std > 1e-6, network.encoder.std.cpu()))
        network.scale.mul_(np.sqrt(np.mean(rewards**2)) if len(rewards) else 1.0)


# ---- Replay ----


class Step(NamedTuple):
    """One transition from each of some environments."""

    lane: np.ndarray  # which environments  (E,)
    frame: np.ndarray  # the newest frame that the action was chosen on  (E, *frame)
    action: np.ndarray
    reward: np.ndarray
    next_frame: np.ndarray  # the frame that it led to, never one from a reset
    terminal: np.ndarray  # no value lies beyond: a true end or a lost life
    ended: np.ndarray  # the episode is over, by a true end or a time limit


class Batch(NamedTuple):
    obs: Tensor  # s  (B, S, *frame)
    action: Tensor  # a  (B,)
    reward: Tensor  # R, the discounted sum of k <= n rewards  (B,)
    discount: Tensor  # d: gamma^k, or 0 after a terminal  (B,)
    next_obs: Tensor  # s', k steps later  (B, S, *frame)


class Replay:
    """A ring of frames for each environment, interleaved: the slot after i is i + lanes.

    Each frame is stored once; stacks and n-step returns are built when sampled. A slot is `ready` once it also holds
    the action taken there. An episode's last frame and a lane's newest have none, so n-step windows stop at them.
    """

    def __init__(self, args: Args, frame: np.ndarray, lanes: int, device: torch.device, rng: np.random.Generator):
        self.lanes, self.stack, self.gamma, self.device, self.rng = lanes, args.frame_stack, args.gamma, device, rng
        least = max(args.batch_size, lanes * (self.stack + 2))
        require(args.buffer_size >= least, f"--buffer-size must be at least {least} for this batch, stack and lanes")
        self.size = size = args.buffer_size // lanes * lanes
        with blame(f"--buffer-size {args.buffer_size} does not fit in memory", MemoryError, ValueError):
            self.frames = np.zeros((size, *frame.shape), frame.dtype)
            self.action, self.age = np.zeros(size, np.int64), np.zeros(size, np.int32)  # age: steps into the episode
            self.reward = np.zeros(size, np.float32)
            self.terminal, self.ready = np.zeros(size, bool), np.zeros(size, bool)
        self.newest = np.arange(lanes) - lanes  # each lane's last written slot
        self.ended = np.ones(lanes, bool)
        self.used = 0  # no slot from here on has been written

    def after(self, slots: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
        return (slots + steps * self.lanes) % self.size

    def add(self, step: Step) -> np.ndarray:
        """Store the transitions, and return the slots that became ready or ceased to be."""
        first = self.ended[step.lane]
        spoiled = [self.write(step.lane[first], step.frame[first], age=0)] if first.any() else []
        slots = self.newest[step.lane]
        self.action[slots], self.reward[slots], self.terminal[slots] = step.action, step.reward, step.terminal
        self.ready[slots], self.ended[step.lane] = True, step.ended
        spoiled.append(self.write(step.lane, step.next_frame, age=self.age[slots] + 1))
        return np.concatenate([slots, *spoiled])

    def write(self, lanes: np.ndarray, frames: np.ndarray, age: int | np.ndarray) -> np.ndarray:
        """Overwrite the lanes' oldest frames, and retire the slots whose stacks began with them."""
        slots = self.newest[lanes] = self.after(self.newest[lanes], 1)
        self.frames[slots], self.age[slots] = frames, age
        self.used = max(self.used, int(slots.max()) + 1)
        spoiled = self.after(slots, self.stack - 1)
        self.ready[spoiled] = False
        return spoiled

    def draw(self, count: int) -> np.ndarray:
        """Ready slots, uniformly and with replacement."""
        slots = np.empty(0, np.int64)
        while len(slots) < count:
            drawn = self.rng.integers(self.used, size=2 * count)
            slots = np.concatenate([slots, drawn[self.ready[drawn]]])
        return slots[:count]

    def observe(self, slots: np.ndarray) -> Tensor:
        """The stacks that end at these slots. Early in an episode its first frame repeats."""
        back = np.minimum(np.arange(self.stack - 1, -1, -1), self.age[slots, None])  # (B, S)
        return torch.as_tensor(self.frames.take(self.after(slots[:, None], -back), axis=0), device=self.device)

    def batch(self, slots: np.ndarray, n_step: int) -> Batch:
        window = self.after(slots, np.arange(n_step)[:, None])  # (n, B)
        taken = self.ready[window]
        taken[1:] &= ~self.terminal[window[:-1]]
        taken = np.logical_and.accumulate(taken)
        k = taken.sum(0)
        reward = self.gamma ** np.arange(n_step) @ (self.reward[window] * taken)
        discount = self.gamma**k * ~self.terminal[self.after(slots, k - 1)]
        columns = self.action[slots], reward.astype(np.float32), discount.astype(np.float32)
        action, reward, discount = (torch.as_tensor(column, device=self.device) for column in columns)
        return Batch(self.observe(slots), action, reward, discount, self.observe(self.after(slots, k)))

    def state_dict(self) -> dict[str, Tensor]:
        """Views of the arrays, not copies. `ended` is left out, so that episodes start afresh after a resume."""
        names = "frames", "action", "age", "reward", "terminal", "ready"
        arrays = {name: getattr(self, name)[: self.used] for name in names} | {"newest": self.newest}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.used = len(state["frames"])
        for name, saved in state.items():
            getattr(self, name)[: len(saved)] = saved.numpy()


class Priorities:
    """Draw slot i with probability p_i^alpha / sum p^alpha, through a tree of two levels: blocks, then slots."""

    BLOCK = 32

    def __init__(self, args: Args, replay: Replay) -> None:
        self.replay, self.alpha, self.eps = replay, args.prioritized_replay_alpha, args.prioritized_replay_eps
        self.mass = np.zeros((math.ceil(replay.size / self.BLOCK), self.BLOCK))  # p^alpha; 0 unless ready
        self.sums = self.mass.sum(1)
        self.top = 1.0  # the largest recent mass

    def assign(self, slots: np.ndarray, mass: np.ndarray) -> None:
        self.mass.put(slots, mass)
        blocks = slots // self.BLOCK
        self.sums[blocks] = self.mass[blocks].sum(1)

    def admit(self, slots: np.ndarray) -> None:
        """New transitions get the top priority, and retired ones none."""
        self.assign(slots, self.top * self.replay.ready[slots])

    def update(self, slots: np.ndarray, errors: Tensor) -> None:
        mass = (np.abs(errors.numpy(force=True), dtype=float) + self.eps) ** self.alpha
        self.assign(slots, mass)
        self.top = max(0.999 * self.top, float(mass.max()))  # it fades, or one early spike would rule for ever

    def draw(self, count: int) -> np.ndarray:
        """One slot from each of `count` equal strata of the total mass."""
        ends = self.sums.cumsum()
        points = (np.arange(count) + self.replay.rng.random(count)) * (ends[-1] / count)
        # Each minimum keeps a point that rounding pushed past the end from landing on an empty slot.
        blocks = ends.searchsorted(np.minimum(points, np.nextafter(ends[-1], 0)), side="right")
        inner = self.mass[blocks].cumsum(1)
        points = np.minimum(points - ends[blocks - 1] * (blocks > 0), np.nextafter(inner[:, -1], 0))
        return blocks * self.BLOCK + (inner > points[:, None]).argmax(1)

    def weights(self, slots: np.ndarray, beta: float) -> Tensor:
        """w = (N P)^-beta over the batch's largest, in which N and the total mass cancel."""
        mass = self.mass.take(slots)
        return torch.as_tensor((mass.min() / mass) ** beta, dtype=torch.float32, device=self.replay.device)

    def state_dict(self) -> dict[str, Any]:
        return {"mass": torch.from_numpy(self.mass), "top": self.top}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.mass[:], self.top = state["mass"].numpy(), state["top"]
        self.sums = self.mass.sum(1)


# ---- Environments ----


class Envs:
    """Environments that step together and restart by themselves. `obs` holds their stacks: (E, S, *frame)."""

    def __init__(self, args: Args, count: int, watch: bool = False) -> None:
        spec, self.args = find_spec(args), args
        threaded = is_atari(args) and not spec.kwargs.keys() & {"obs_type", "mode", "difficulty", "continuous"}
        self.games = (AtariGames if threaded else GymGames)(args, spec, count, watch)
        self.frame, self.n_actions = self.games.frame, self.games.n_actions
        self.lanes = np.arange(count)

    def reset(self, seed: int) -> None:
        self.obs = np.repeat(finite("observation", self.games.reset(seed))[:, None], self.args.frame_stack, axis=1)
        self.returns, self.lengths = np.zeros(len(self.lanes)), np.zeros(len(self.lanes), int)

    def send(self, actions: np.ndarray) -> None:
        self.actions = actions
        self.games.send(actions)

    def receive(self) -> Step:
        """The outcome of the actions sent. `finished` maps each lane that ended to its raw return and its length."""
        frame = self.obs[:, -1]
        next_frame, reward, terminal, ended, first_frames = self.games.receive()
        self.obs = np.concatenate([self.obs[:, 1:], finite("observation", next_frame)[:, None]], axis=1)
        self.returns += finite("reward", reward)
        self.lengths += 1
        self.finished = {}
        for lane, first_frame in zip(ended.nonzero()[0], first_frames, strict=True):
            self.finished[lane] = float(self.returns[lane]), int(self.lengths[lane])
            self.obs[lane], self.returns[lane], self.lengths[lane] = finite("observation", first_frame), 0, 0
        reward = np.sign(reward) if self.args.clip_rewards else reward
        return Step(self.lanes, frame, self.actions, reward, next_frame, terminal, ended)

    def close(self) -> None:
        self.games.close()


class AtariGames:
    """ALE's own threads skip 4 frames, take the brighter of the last two, and shrink it to a grey image."""

    fps = 15

    def __init__(self, args: Args, spec: EnvSpec, count: int, watch: bool) -> None:
        kwargs: Any = dict(spec.kwargs, num_envs=count, stack_num=1, reward_clipping=False, autoreset_mode="SameStep")
        if args.max_episode_steps:
            kwargs["max_num_frames_per_episode"] = args.max_episode_steps * kwargs["frameskip"]
        side, self.size = max(84, args.frame_size), args.frame_size
        with blame("--env-kwargs", TypeError):
            self.ales = [AtariVectorEnv(**kwargs, img_height=side, img_width=side)]
        if watch:  # ALE cannot render these games, so a twin in full colour plays the same seeds and actions
            self.ales.append(AtariVectorEnv(**kwargs, img_height=210, img_width=160, grayscale=False))
        self.names = [action.name for action in self.ales[0].ale.get_action_set()]
        self.frame, self.n_actions = np.zeros((self.size, self.size, 1), np.uint8), len(self.names)
        self.space, self.life_loss = gym.spaces.Box(0, 255, (side, side), np.uint8), args.life_loss
        self.to_action: Callable[[int], Any] = int

    def reset(self, seed: int) -> np.ndarray:
        self.outputs: list[Any] = [ale.reset(seed=seed) for ale in self.ales]
        obs, info = self.outputs[0]
        self.lives, self.lost_life = info["lives"], np.zeros(len(obs), bool)
        return self.to_frames(obs)

    def to_frames(self, obs: np.ndarray) -> np.ndarray:  # ALE's (E, 1, H, W) to (E, size, size, 1)
        return resize(obs[:, 0, ..., None], self.size)

    def send(self, actions: np.ndarray) -> None:
        if "FIRE" in self.names:  # some games wait for it after a lost life
            actions = np.where(self.lost_life, self.names.index("FIRE"), actions)
        for ale in self.ales:
            ale.send(actions)

    def receive(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Iterable[np.ndarray]]:
        self.outputs = [ale.recv() for ale in self.ales]
        obs, reward, terminated, truncated, info = self.outputs[0]
        frames, ended = self.to_frames(obs), terminated | truncated
        self.lives, self.lost_life = info["lives"], (info["lives"] < self.lives) & ~ended
        first_frames = frames[ended]
        if ended.any():
            frames[ended] = self.to_frames(info["final_obs"][ended])
        return frames, reward, terminated | (self.lost_life & self.life_loss), ended, first_frames

    def render(self) -> np.ndarray:
        twin_obs, *_ = self.outputs[1]
        return twin_obs[0, 0]

    def close(self) -> None:
        self.ales.clear()  # their threads end with them


class GymGames:
    """Any other gymnasium environment, with observations turned into frames and actions counted from 0."""

    def __init__(self, args: Args, spec: EnvSpec, count: int, watch: bool) -> None:
        kwargs: dict[str, Any] = {"render_mode": "rgb_array"} if watch else {}
        make = partial(gym.make, spec, args.max_episode_steps or None, disable_env_checker=True)
        self.envs = [construct(make, kwargs) for _ in range(count)]
        env = self.envs[0]
        require_pictures(args, env)
        self.space, self.fps = env.observation_space, env.metadata.get("render_fps", 30)
        self.to_frame = partial(to_frame, self.space, args.frame_size)
        self.frame = example_frame(self.space, args.frame_size)
        space = env.action_space
        if isinstance(space, gym.spaces.Box) and space.is_bounded() and args.action_bins**space.low.size <= 4096:
            binned = gym.wrappers.DiscretizeAction(env, args.action_bins)  # type: ignore[var-annotated]
            self.n_actions, self.to_action = args.action_bins**space.low.size, binned.action
        elif isinstance(space, gym.spaces.Discrete):
            self.n_actions, self.to_action = int(space.n), int(space.start).__add__
        else:
            raise UsageError(f"actions must be Discrete, or a bounded Box of at most 4096 bins, not {space}")

    def reset(self, seed: int) -> np.ndarray:
        return np.array([self.to_frame(env.reset(seed=seed + lane)[0]) for lane, env in enumerate(self.envs)])

    def send(self, actions: np.ndarray) -> None:
        self.actions = actions.tolist()

    def receive(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Iterable[np.ndarray]]:
        outcomes, first_frames = [], []
        for env, action in zip(self.envs, self.actions, strict=True):
            obs, reward, terminated, truncated, _ = env.step(self.to_action(action))
            outcomes.append((self.to_frame(obs), float(reward), bool(terminated), bool(terminated or truncated)))
            if terminated or truncated:
                first_frames.append(self.to_frame(env.reset()[0]))
        frames, rewards, terminal, ended = map(np.array, zip(*outcomes, strict=True))
        return frames, rewards, terminal, ended, first_frames

    def render(self) -> np.ndarray:
        return np.asarray(self.envs[0].render())

    def close(self) -> None:
        for env in self.envs:
            env.close()


def to_frame(space: gym.Space[Any], frame_size: int, obs: Any) -> np.ndarray:
    """Copy an observation into an image (H, W, C) if it has two sides of 8 or more, and else into a vector (D,)."""
    shape = space.shape or ()
    if not isinstance(space, gym.spaces.Box) or len(shape) not in (2, 3) or sorted(shape)[-2] < 8:
        return gym.spaces.flatten(space, obs).astype(np.float32)  # type: ignore[union-attr]
    image = np.atleast_3d(np.array(obs, np.uint8 if space.dtype in (np.uint8, bool) else np.float32))
    if space.dtype == bool:
        image *= 255
    if len(shape) == 3 and shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2]):
        image = image.transpose(1, 2, 0)  # the channels came first
    return resize(image[None], frame_size)[0] if max(image.shape[:2]) > 24 else image


def resize(images: np.ndarray, size: int) -> np.ndarray:
    """(N, H, W, C) to (N, size, size, C). The averages overlap, so a small object's place within a pixel shows."""
    resized = F.interpolate(torch.from_numpy(images).permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1).numpy()


def example_frame(space: gym.Space[Any], frame_size: int) -> np.ndarray:
    with blame(f"cannot learn from the observation space {space}", NotImplementedError, AttributeError):
        return to_frame(space, frame_size, space.sample())


def find_spec(args: Args) -> EnvSpec:
    """Look up --env-id, after importing its module, and add --env-kwargs."""
    module, _, name = args.env_id.rpartition(":")
    spec = EnvSpec(name, args.env_id) if module and hasattr(import_here(module), name) else None
    if not spec and name not in gym.registry:
        for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=name.split("/")[0]):
            plugin.load()()
    if not spec:
        namespace, base, version = parse_env_id(name)
        spec = gym.spec(get_env_id(namespace, base, find_highest_version(namespace, base)) if version is None else name)
    frameskip = {"frameskip": 4} if spec.entry_point == "ale_py.env:AtariEnv" else {}
    return replace(spec, kwargs=spec.kwargs | frameskip | env_kwargs(args))


def is_atari(args: Args) -> bool:
    spec = find_spec(args)
    return spec.entry_point == "ale_py.env:AtariEnv" and spec.kwargs.get("obs_type") != "ram"


def import_here(module: str) -> Any:
    """Import a module that is installed or lies in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with blame(f"cannot import {module} (if a package is missing, pip install it)", ModuleNotFoundError):
        return importlib.import_module(module)


def construct(make: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Build an environment. A wrong argument is the user's slip; any other fault keeps its traceback."""
    try:
        return make(**kwargs)
    except TypeError as error:
        require(not re.search("unexpected keyword|required .* argument", str(error)), f"--env-kwargs: {error}")
        raise


def env_kwargs(args: Args) -> dict[str, Any]:
    with blame(f"--env-kwargs must be a JSON object, not {args.env_kwargs}", ValueError, TypeError):
        return {**json.loads(args.env_kwargs)}


def require_pictures(args: Args, env: Any) -> None:
    can_render = "rgb_array" in env.metadata.get("render_modes", ())
    require(can_render or not (args.render or args.capture_video), f"{args.env_id} cannot render to rgb_array")


def finite(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UsageError(f"the environment gave a NaN or infinite {name}")
    return values


# ---- Evaluation ----

EVAL_STEP_CAP = 27_000  # for episodes with no time limit; on Atari it is half an hour of play


def evaluate(args: Args, network: Network, video_name: Path, run: "Run | None" = None) -> dict[str, Any]:
    """Play --eval-episodes without noise. Each environment counts one episode a round, so short ones get no edge."""
    watch = args.render or args.capture_video
    count = 1 if watch else min(args.eval_episodes, 20)
    cap = args.max_episode_steps or find_spec(args).max_episode_steps or EVAL_STEP_CAP
    rng = np.random.default_rng([args.seed, 1])
    seed, network = int(rng.integers(2**30)), copy.deepcopy(network).eval()
    returns: list[float] = []
    with closing(Envs(args, count, watch)) as envs:
        for first in range(0, args.eval_episodes, count):
            envs.reset(seed + first)
            scores: list[float | None] = [None] * min(count, args.eval_episodes - first)
            with screen(args, f"{video_name}-episode-{first}.mp4", envs.games.fps) as show:
                for _ in range(cap):
                    if watch:
                        show(envs.games.render())
                    envs.send(epsilon_greedy(network, envs.obs, args.eval_epsilon, rng))
                    envs.receive()
                    if run:
                        run.stop_if_asked()
                    for lane, (score, _) in envs.finished.items():
                        if lane < len(scores) and scores[lane] is None:
                            scores[lane] = score
                    if None not in scores:
                        break
                else:
                    tqdm.write(f"evaluation stopped {scores.count(None)} episodes at the cap of {cap} steps")
            returns += [float(envs.returns[lane]) if score is None else score for lane, score in enumerate(scores)]
    return summarise(returns)


def summarise(returns: list[float]) -> dict[str, Any]:
    stderr = float(np.std(returns, ddof=1) / math.sqrt(len(returns))) if len(returns) > 1 else None
    return {"eval_return": float(np.mean(returns)) if returns else None, "eval_stderr": stderr, "eval_returns": returns}


@contextmanager
def screen(args: Args, path: str, fps: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that sends a picture to the window, to the video, or to both."""
    with ExitStack() as stack:
        if args.capture_video:
            import imageio.v2

            Path(path).parent.mkdir(exist_ok=True)
            video = stack.enter_context(imageio.v2.get_writer(path, fps=fps, macro_block_size=2))
        if args.render:
            import pygame

            clock = pygame.time.Clock()
            stack.callback(pygame.display.quit)

        def show(picture: np.ndarray) -> None:
            zoom = max(1, 480 // max(picture.shape))
            picture = (picture * 255 if picture.dtype.kind == "f" else picture).astype(np.uint8)
            picture = picture.repeat(zoom, 0).repeat(zoom, 1)
            if args.capture_video:
                video.append_data(picture)
            if args.render:
                window = pygame.display.get_surface() or pygame.display.set_mode(picture.shape[1::-1])
                window.blit(pygame.surfarray.make_surface(picture.swapaxes(0, 1)), (0, 0))
                pygame.display.flip()
                clock.tick(fps)
                if any(event.type == pygame.QUIT for event in pygame.event.get()):
                    signal.raise_signal(signal.SIGINT)

        yield show


class Agent(nn.Module):
    """A trained network that takes the environment's own observations and gives its own actions."""

    def __init__(self, args: Args, network: Network, space: gym.Space[Any], to_action: Callable[[int], Any]) -> None:
        super().__init__()
        self.args, self.network, self.space, self.to_action = args, network, space, to_action

    def encode(self, obs: Iterable[Any]) -> Tensor:
        stacks = obs if self.args.frame_stack > 1 else ([one] for one in obs)
        frames = [[to_frame(self.space, self.args.frame_size, one) for one in stack] for stack in stacks]
        return torch.as_tensor(np.array(frames), device=self.network.scale.device)

    def q_values(self, obs: Iterable[Any]) -> np.ndarray:
        """(B, A) for a batch of observations; with --frame-stack, of stacks with the oldest frame first."""
        return self.network.q_values(self.encode(obs)).numpy(force=True)

    def act(self, obs: Iterable[Any]) -> np.ndarray:
        """The greedy action for each of a batch of observations."""
        return np.array([self.to_action(action) for action in self.network.greedy(self.encode(obs)).tolist()])


def load_agent(path: str | Path, **settings: Any) -> Agent:
    """Open a saved model. Its environment is built once, for the spaces; `settings` override the saved ones."""
    args = make_args(**settings | {"evaluate": path})
    with closing(Envs(args, 1)) as envs:
        network = Network(args, envs.frame, envs.n_actions).to(find_device(args))
        load_weights(network, path)
        return Agent(args, network, envs.games.space, envs.games.to_action).eval().requires_grad_(False)


# ---- Run ----


class Run(ExitStack):
    """One training run: its counters, folder, evaluations and checkpoints."""

    SAVED = "step", "updates", "episodes", "recent", "horizon", "evaluated", "name"

    def __init__(self, args: Args) -> None:
        super().__init__()
        check(args)
        require(not args.evaluate, "--evaluate plays a model; it cannot be trained with")
        self.step = self.updates = self.episodes = self.evaluated = 0
        self.recent: list[float] = []  # the last 10 returns
        self.horizon = args.total_timesteps  # what the schedules span, even once the run is extended
        self.name, self.began = uuid.uuid4().hex, time.monotonic()
        self.notes: dict[str, Tensor | float] = {}
        env, now = re.sub(r"[^\w.-]", "_", args.env_id), datetime.now().strftime("%Y%m%d-%H%M%S-%f")
        self.folder = Path(args.resume or args.run_dir or f"runs/{env}__{args.exp_name}__{args.seed}__{now}")
        self.args, self.device = replace(args, run_dir=str(self.folder)), find_device(args)
        self.rng = np.random.default_rng(args.seed)
        self.seed_libraries()
        self.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads or torch.get_num_threads())
        # Once it has freed a large block, glibc reuses smaller ones and stops asking the system anew at each update.
        torch.empty(32_000_000, dtype=torch.uint8)

    def new_seed(self) -> int:
        return int(self.rng.integers(2**30))

    def seed_libraries(self) -> None:
        """Every other generator descends from self.rng, which is thus the only one to save."""
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(self.new_seed())

    def start(self, model: Any, target: nn.Module, **parts: Any) -> None:
        """Claim the folder and, on --resume, restore the two networks and the parts, which all have a state_dict."""
        args, checkpoint = self.args, self.folder / "checkpoint.pt"
        self.model, self.parts = model, dict(model=model, target=target, **parts)
        restoring = args.resume and (checkpoint.exists() or (self.folder / "model.pt").exists())
        if args.load_model and not restoring:
            load_weights(model, args.load_model)
            target.load_state_dict(model.state_dict())
        self.signals = self.enter_context(deferred_signals())
        self.enter_context(claim(self.folder, fresh=not args.resume))
        log_sizes = {}
        if restoring:
            state = read(checkpoint)
            for name, part in self.parts.items():
                part.load_state_dict(copy.deepcopy(state[name]) if "optimizer" in name else state[name])
            vars(self).update(state["counters"], began=self.began - state["seconds"])
            self.rng.bit_generator.state, log_sizes = state["rng"], state["log_sizes"]
            self.seed_libraries()
        settings = json.dumps(vars(args), indent=2)
        write(self.folder / "args.json", lambda file: file.write(settings.encode()))
        print(f"{ALGORITHM} on {self.device}:", " ".join(f"{name}={value}" for name, value in vars(args).items()))
        if args.learning_starts >= args.total_timesteps:
            print("this run ends before --learning-starts, so it will learn nothing")
        self.log = Log(self, log_sizes)
        self.best = read(self.folder / "best.pt")["eval_return"] if (self.folder / "best.pt").exists() else -math.inf
        self.saved_at = time.monotonic()

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def progress(self, fraction: float = 1.0) -> float:
        """From 0 to 1 over the first `fraction` of the run."""
        return min(self.step / (fraction * self.horizon), 1.0) if fraction else 1.0

    def count(self, steps: int, finished: dict[Any, tuple[float, int]]) -> range:
        """Count steps and finished episodes. Return the numbers of those steps that come after the warm-up."""
        before, self.step = self.step, self.step + steps
        for score, length in finished.values():
            self.episodes, self.recent = self.episodes + 1, [*self.recent[-9:], score]
            self.log.episode(score, length)
        return range(max(before, self.args.learning_starts) + 1, min(self.step, self.args.total_timesteps) + 1)

    def descend(self, optimizer: torch.optim.Optimizer, loss: Tensor, counts: int = 1) -> None:
        """One gradient step. It adds `counts` to the number of updates."""
        require(math.isfinite(loss.item()), "the loss is NaN or infinite")
        for group in optimizer.param_groups if self.args.anneal_lr else ():
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * (1 - 0.98 * self.progress())
        optimizer.zero_grad()
        loss.backward()
        if self.args.max_grad_norm:
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
            if norm > self.args.max_grad_norm:
                nn.utils.clip_grads_with_norm_(weights, self.args.max_grad_norm, norm)
        optimizer.step()
        self.updates += counts

    def note(self, values: dict[str, Tensor | float]) -> None:
        """Keep these for the next report, which logs the mean of each."""
        self.notes |= values

    def going(self) -> bool:
        """Whether to take another step. Before it come any report, evaluation and checkpoint that are due."""
        args = self.args
        won = args.target_return is not None and len(self.recent) == 10 and sum(self.recent) / 10 >= args.target_return
        if won or self.step >= args.total_timesteps or 0 < args.total_episodes <= self.episodes:
            return False
        if self.step // 1000 > self.log.reported // 1000:
            self.log.report()
        every = args.eval_frequency
        if every and args.eval_episodes and self.step // every > self.evaluated // every:
            self.evaluate()
        self.stop_if_asked()
        if time.monotonic() - self.saved_at > args.checkpoint_interval:
            self.save()
        return True

    def stop_if_asked(self) -> None:
        if self.signals:
            self.save()
            tqdm.write(f"stopped at step {self.step}; go on with: {command('--resume', self.folder)}")
            raise KeyboardInterrupt if self.signals[0] == signal.SIGINT else SystemExit(128 + self.signals[0])

    def evaluate(self) -> dict[str, Any]:
        result = evaluate(self.args, self.model, self.folder / "videos" / f"step-{self.step}", self)
        score, self.evaluated = result["eval_return"], self.step
        self.log.scalars({"eval/episodic_return": score})
        tqdm.write(f"step {self.step}: evaluation return {score:.4g}")
        if score >= self.best:
            self.best = score
            self.save_file("best.pt", eval_return=score)
        if self.args.keep_models:
            self.save_file(f"model-{self.step}.pt", eval_return=score)
        return result

    def save_file(self, name: str, **more: Any) -> None:
        require(all(weight.isfinite().all() for weight in self.model.parameters()), "the weights are NaN or infinite")
        header = dict(format=FORMAT, algorithm=ALGORITHM, args=vars(self.args), step=self.step)
        write(self.folder / name, partial(torch.save, header | {"model": self.model.state_dict()} | more))

    def save(self) -> None:
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        counters = {name: getattr(self, name) for name in self.SAVED}
        state = dict(counters=counters, seconds=self.seconds(), rng=self.rng.bit_generator.state)
        self.save_file("checkpoint.pt", **parts, **state, log_sizes=self.log.flush())
        self.save_file("model.pt")
        self.saved_at = time.monotonic()

    def finish(self) -> dict[str, Any]:
        """Save, evaluate the final model, and write result.json."""
        self.log.report()
        self.save()
        result = self.evaluate() if self.args.eval_episodes else summarise([])
        self.log.hparams(result["eval_return"])
        packages = "torch", "gymnasium", "ale-py", "numpy", "tyro", "tensorboard", "tqdm"
        hardware = dict(platform=platform.platform(), cpu=torch.cpu.get_capabilities().get("cpu_name"))
        result |= dict(format=FORMAT, algorithm=ALGORITHM, args=vars(self.args), steps=self.step, updates=self.updates)
        result |= dict(episodes=self.episodes, seconds=self.seconds())
        result["hardware"] = hardware | dict(cores=os.cpu_count(), device=str(self.device))
        result["versions"] = {name: importlib.metadata.version(name) for name in packages} | {"python": sys.version}
        text = json.dumps(result, indent=2)
        write(self.folder / "result.json", lambda file: file.write(text.encode()))
        self.close()
        print(f"{self.step} steps in {result['seconds']:.0f} s; final evaluation return {result['eval_return']}")
        print(f"replay it with: {command('--evaluate', self.folder / 'model.pt')}")
        return json.loads(text)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if isinstance(error, UsageError) and hasattr(self, "log"):
            raise UsageError(f"stopped at step {self.step}: {error}") from error


class UsageError(ValueError):
    """A fault that the user can mend, shown as one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


@contextmanager
def blame(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn these kinds of exception into a UsageError."""
    try:
        yield
    except kinds as error:
        raise UsageError(f"{message}: {error}") from error


logging_errors = partial(blame, "cannot write the logs; the last checkpoint is unharmed", OSError)


class Log:
    """episodes.csv, TensorBoard, Weights & Biases and the progress bar. The run closes them."""

    @logging_errors()
    def __init__(self, run: Run, sizes: dict[str, int]) -> None:
        self.run, args = run, run.args
        for path in self.paths():  # what was logged after the checkpoint is about to happen again
            os.truncate(path, sizes.get(path.name, 0))
        # Unbuffered and on this thread: a full disk is an error at once. SummaryWriter's thread would hang on it.
        self.csv = run.enter_context(open(run.folder / "episodes.csv", "ab", buffering=0))
        self.events = run.enter_context(open(run.folder / f"events.out.tfevents.{time.time_ns()}", "ab", buffering=0))
        self.event(file_version="brain.Event:2")
        if not sizes:
            self.csv.write(b"step,seconds,return,length\n")
        if args.track:
            import wandb

            where: Any = dict(project=args.wandb_project_name, entity=args.wandb_entity, dir=run.folder)
            with blame("--track", wandb.Error):
                self.wandb = wandb.init(**where, name=run.folder.name, id=run.name, resume="allow", config=vars(args))
            run.enter_context(self.wandb).define_metric("*", step_metric="global_step")
        tqdm.monitor_interval = 0  # no thread that outlives the run
        self.bar = run.enter_context(tqdm(initial=run.step, total=args.total_timesteps, unit="step", disable=None))
        self.reported, self.reported_at, self.printed_at = run.step, run.seconds(), run.seconds()

    def paths(self) -> list[Path]:
        return [*self.run.folder.glob("episodes.csv"), *self.run.folder.glob("events.out.tfevents.*")]

    @logging_errors()
    def event(self, **content: Any) -> None:
        RecordWriter(self.events).write(Event(wall_time=time.time(), step=self.run.step, **content).SerializeToString())

    def scalars(self, values: dict[str, float]) -> None:
        self.event(summary={"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]})
        if self.run.args.track:
            self.wandb.log(values | {"global_step": self.run.step})

    @logging_errors()
    def episode(self, score: float, length: int) -> None:
        self.csv.write(f"{self.run.step},{self.run.seconds():.2f},{score},{length}\n".encode())
        self.scalars({"charts/episodic_return": score, "charts/episodic_length": length})

    def report(self) -> None:
        run, now = self.run, self.run.seconds()
        steps, recent = run.step - self.reported, f"{np.mean(run.recent):.4g}" if run.recent else "-"
        if not steps:
            return
        speed = steps / max(now - self.reported_at, 1e-9)
        means = {tag: value.mean().item() if isinstance(value, Tensor) else value for tag, value in run.notes.items()}
        self.scalars(means | {"charts/SPS": speed})
        self.bar.set_postfix_str(f"return {recent}", refresh=False)
        self.bar.update(steps)
        self.reported, self.reported_at = run.step, now
        if self.bar.disable and now - self.printed_at > 30:
            print(f"step {run.step}/{run.args.total_timesteps}: return {recent}, {speed:.0f} steps/s", flush=True)
            self.printed_at = now

    def hparams(self, score: float | None) -> None:
        settings = {k: v if isinstance(v, int | float) else str(v) for k, v in vars(self.run.args).items()}
        for part in summary.hparams(settings, {"eval/episodic_return": score}):
            self.event(summary=part)

    @logging_errors()
    def flush(self) -> dict[str, int]:
        """Force the logs to disk, and return their sizes."""
        for file in (self.csv, self.events):
            os.fsync(file.fileno())
        return {path.name: path.stat().st_size for path in self.paths()}


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that a run can save between two steps. A second Ctrl-C does not wait."""
    caught: list[int] = []

    def catch(number: int, _: object) -> None:
        if caught and number == signal.SIGINT:
            raise KeyboardInterrupt
        caught.append(number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, catch))
        yield caught


# ---- Files ----

FORMAT = 1


@contextmanager
def claim(folder: Path, fresh: bool) -> Iterator[None]:
    """Hold a run's folder. SQLite's lock works on every system, and dies with the process."""
    used = any((folder / name).exists() for name in ("args.json", "episodes.csv", "model.pt", "checkpoint.pt"))
    require(not (fresh and used), f"{folder} already holds a run: use --resume, or another --run-dir")
    with blame(f"cannot write to {folder}", OSError, sqlite3.Error):
        folder.mkdir(parents=True, exist_ok=True)
        lock = sqlite3.connect(folder / ".lock", timeout=0)
    with closing(lock):
        with blame(f"{folder} is in use by another process", sqlite3.Error):
            lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        yield


def write(path: Path, fill: Callable[[BinaryIO], object]) -> None:
    """Replace a file whole or not at all."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("wb") as file:
            fill(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise UsageError(f"cannot write {path}; the last good one is kept: {error.__context__ or error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | Path) -> dict[str, Any]:
    """Open a model or checkpoint of this script's, without running any code in it."""
    with blame(f"cannot read {path} as a model or checkpoint", Exception):
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, "it is damaged")
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        require(isinstance(saved, dict) and "algorithm" in saved, "another program wrote it")
        require(saved["algorithm"] == ALGORITHM, f"it belongs to {saved['algorithm']}, and this is {ALGORITHM}")
        require(saved["format"] <= FORMAT, f"it has format {saved['format']}, which needs a newer script")
    return saved


def load_weights(model: nn.Module, path: str | Path) -> None:
    with blame(f"{path} does not fit this environment and network", RuntimeError):
        model.load_state_dict(read(path)["model"])


# ---- Entry points ----

# What --resume may change, and what a saved model does not hand on.
ADJUSTABLE = re.compile(
    "total_.*|target_return|eval_.*|render|capture_video|keep_models|checkpoint_interval|resume|run_dir|device|threads"
    "|track|wandb_.*"
)
PERSONAL = re.compile("run_dir|resume|load_model|evaluate|render|capture_video|device|track|exp_name")


def defaults(args: Args) -> dict[str, Any]:
    """What stands for flags that were not given: a resumed run's settings, a saved model's, or else the recipe."""
    if args.resume:
        with blame(f"{args.resume} holds no run to resume", OSError, ValueError):
            saved = json.loads(Path(args.resume, "args.json").read_text())
    elif model := args.evaluate or args.load_model:
        saved = {name: value for name, value in read(model)["args"].items() if not PERSONAL.fullmatch(name)}
        saved["eval_episodes"] = saved["eval_episodes"] or (Args.eval_episodes if args.evaluate else 0)
    else:
        return recipe(args)
    require(args.preset in ("fast", saved["preset"]), f"--preset cannot change the saved settings ({saved['preset']})")
    require(saved.keys() <= vars(args).keys(), "those settings were saved by another script")
    return {name: plain(value) for name, value in saved.items()}


def plain(value: Any) -> Any:
    """A setting as the command line would have made it."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return json.dumps(value) if isinstance(value, dict) else str(value) if isinstance(value, Path) else value


def make_args(**given: Any) -> Args:
    """The settings that the command line would make of these flags."""
    given = {name: plain(value) for name, value in given.items()}
    return Args(**defaults(Args(**given)) | given)


def check(args: Args) -> None:
    """Refuse values that are out of range or at odds with each other, and extras that are not installed."""
    saved = defaults(args) if args.resume else {}
    for name, value in vars(args).items():
        flag, kind = "--" + name.replace("_", "-"), Args.__annotations__[name]
        if get_origin(kind) is Annotated:
            low, high = kind.__metadata__
            fits = [low <= number <= high and math.isfinite(number) for number in np.ravel(value)]
            require(fits and all(fits), f"{flag} must be from {low} to {high}, not {value}")
        if get_origin(kind) is Literal:
            require(value in get_args(kind), f"{flag} must be one of {get_args(kind)}, not {value}")
        require(saved.get(name, value) == value or ADJUSTABLE.fullmatch(name), f"--resume cannot change {flag}")
    shown = args.render or args.capture_video or args.evaluate
    require(args.eval_episodes or not shown, "--render, --capture-video and --evaluate need --eval-episodes above 0")
    require(not (args.evaluate and (args.resume or args.load_model)), "--evaluate takes no --resume or --load-model")
    for wanted, module, package in [
        (args.render, "pygame", "pygame-ce"),
        (args.capture_video, "imageio_ffmpeg", '"imageio[ffmpeg]"'),
        (args.track, "wandb", "wandb"),
    ]:
        require(not wanted or importlib.util.find_spec(module), f"{module} is missing: pip install {package}")


def find_device(args: Args) -> torch.device:
    with blame(f"--device {args.device} is not available", RuntimeError, AssertionError, ImportError):
        found = torch.accelerator.current_accelerator(check_available=True) if args.device == "auto" else args.device
        return torch.zeros(1, device=found or "cpu").device


def command(flag: str, path: Path) -> str:
    return shlex.join([sys.executable, __file__, flag, str(path)])


def main() -> None:
    try:
        # The first pass finds the environment, preset or saved run that the second takes its defaults from.
        args = tyro.cli(Args, default=Args(**defaults(tyro.cli(Args))))
        if args.evaluate:
            check(args)
            torch.set_num_threads(args.threads or torch.get_num_threads())
            path = Path(args.evaluate)
            network = load_agent(path, **vars(args)).network
            print(json.dumps(evaluate(args, network, path.parent / "videos" / path.stem)))
        else:
            train(args)
    except (UsageError, gym.error.Error) as error:
        sys.exit("error: " + textwrap.shorten(str(error), 500))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
