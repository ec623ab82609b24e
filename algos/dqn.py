# /// script
# requires-python = "==3.14.*"
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=4.7", "gymnasium[atari]>=1.4", "numpy>=2.6",
#     "tensorboard>=2.22", "torch>=2.11", "tqdm>=4.70", "tyro>=1.0",
# ]
# ///
"""DQN: Q-learning with a neural network, a replay buffer and a target network.

With Q' the target network, R the n-step reward and d the discount (gamma^k after k steps, 0 after a terminal):

    y    = R + d max_a Q'(s', a)
    loss = (y - Q(s, a))^2

Mnih et al. 2015, "Human-level control through deep reinforcement learning", Nature 518.

    python dqn.py --env-id PongNoFrameskip-v4
    python dqn.py --env-id CartPole-v1 --n-step 1 --run-dir runs/cartpole
    python dqn.py --evaluate runs/cartpole/model.pt

Shapes: B batch, E environments, S stacked frames, A actions. A frame is (D,) or (H, W, C).
"""

import ast
import copy
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import random
import re
import shlex
import signal
import sys
import time
import warnings
import zipfile
import zlib
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from math import inf, isfinite, prod
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy import ndarray
from numpy.random import Generator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils.tensorboard import summary
from tqdm import tqdm

# ---- Settings ----

ALGORITHM = "dqn"

# Numbers with their lowest and highest allowed values. An integer may be typed as 1e6.
INT = tyro.constructors.PrimitiveConstructorSpec(
    1, "INT", lambda text: float(*text), lambda _: True, lambda n: [str(n)]
)
Count = Annotated[int, 1, inf, INT]
Whole = Annotated[int, 0, inf, INT]
Share = Annotated[float, 0, 1]
Amount = Annotated[float, 0, inf]
Positive = Annotated[float, 1e-30, inf]


@dataclass
class Args:
    """Train DQN. On Atari, and under a preset, the mappings below Args replace some defaults."""

    env_id: str = "CartPole-v1"  # a gymnasium id, module:Name-v0 or module:Class
    env_kwargs: str = "{}"  # arguments for the environment, as JSON or a Python dict
    env_fn: tyro.conf.Suppress[Any] = None  # from Python, a function that makes an environment, instead of those two
    preset: Literal["fast", "paper"] = "fast"  # the recipe; flags that you give override it
    seed: Whole = 1  # seed of the weights, the environments and the sampling
    total_timesteps: Count = 200_000  # agent steps, summed over environments
    num_envs: Count = 8  # environments that step together
    processes: bool = False  # step each environment in a process of its own, for a slow simulator

    gamma: Share = 0.99  # discount a step
    n_step: Count = 12  # rewards summed before bootstrapping, at first
    n_step_fraction: Share = 1.0  # share of the run over which n falls to 1, where values are exact; 0 holds it
    cut_returns: bool = True  # end a sum of rewards before an exploratory action
    loss: Literal["mse", "huber"] = "mse"  # penalty on the TD error
    learning_rate: Positive = 3e-3  # the optimiser's step size at first
    anneal_lr: bool = True  # lower it linearly to a fiftieth over the run
    adam_betas: Annotated[tuple[float, float], 0, 0.999999] = (0.9, 0.999)  # decay of the optimiser's two averages
    adam_eps: Positive = 1e-8  # added to the optimiser's denominator
    weight_decay: Amount = 0.06  # AdamW's pull towards 0, against fitting noise; see `recipe`
    max_grad_norm: Amount = 0.0  # clip the gradient to this norm; 0 is off
    batch_size: Count = 128  # transitions an update
    buffer_size: Count = 100_000  # frames kept for replay
    learning_starts: Whole = 2_000  # random steps before the first update
    train_frequency: Count = 12  # steps between updates
    target_network_frequency: Count = 200  # steps between target syncs
    tau: Annotated[float, 1e-30, 1] = 1.0  # how far a sync moves the target; 1 copies
    start_e: Share = 1.0  # epsilon, the chance of a random action, at first
    end_e: Share = 0.01  # epsilon at last
    exploration_fraction: Share = 0.5  # share of the run over which epsilon falls
    epsilon_decay: Literal["linear", "exponential"] = "linear"  # the shape of that fall
    persistence: Share = 0.97  # this times epsilon is the chance that an exploratory action is repeated

    hidden_sizes: Annotated[tuple[int, ...], 1, inf] = (128, 128)  # widths of the dense layers
    convolutions: Annotated[tuple[int, ...], 1, inf] = (16, 4, 2, 32, 4, 2, 32, 3, 2)  # channels kernel stride ...
    layer_norm: bool = True  # normalise the hidden layers
    calibrate: bool = True  # scale inputs and values by what the warm-up saw
    scale_by_rarity: bool = True  # where rewards are rare values are small, so scale the output down
    rescale: bool = True  # widen the scale of a vector's feature when it outgrows it
    output_scale: Positive = 3.0  # a scalar Q is the last layer's output times this; less makes Q steadier but slower
    observation: Literal["auto", "vector", "image", "board"] = "auto"  # a board is an image stretched to fill bytes
    keep_text: bool = False  # learn from Text spaces too, as character codes
    frame_size: Annotated[int, 25, inf, INT] = 42  # images of more than 24 pixels a side are resized to this
    shift: Whole = 0  # learn from images moved at random by up to this many pixels
    frame_stack: Count = 1  # frames in an observation
    action_bins: Count = 5  # choices in each dimension of a float Box action, from bound to bound
    action_centres: bool = False  # instead, cut any Box into that many bins, and act at their centres
    max_episode_steps: Whole = 0  # a time limit; 0 keeps the environment's own
    clip_rewards: bool = False  # learn from the sign of each reward
    life_loss: bool = True  # on Atari, learn as if a lost life ended the game

    target_return: float | None = None  # stop once the last 10 training episodes, then an evaluation, average this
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
    bfloat16: bool = False  # learn from images in bfloat16, on a CPU that has AVX-512's instructions for it
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "onefile-rl"  # the project there
    wandb_entity: str | None = None  # the team or user there


# The parts of the default recipe that Atari's and the papers' do without.
PLAIN: dict = dict(n_step_fraction=0.0, cut_returns=False, weight_decay=0.0, scale_by_rarity=False, persistence=0.0)
# fmt: off
ATARI: dict = dict(
    total_timesteps=800_000, gamma=0.97, learning_rate=1e-3, batch_size=64, train_frequency=16, learning_starts=6_000,
    target_network_frequency=640, frame_stack=4, clip_rewards=True, eval_frequency=0, eval_episodes=10,
    eval_epsilon=0.001, n_step=5, output_scale=0.03, hidden_sizes=(256,), end_e=0.001,
    num_envs=16, exploration_fraction=0.04, **PLAIN,
)
PAPER: dict = dict(
    total_timesteps=50_000_000, num_envs=16, gamma=0.99, n_step=1, batch_size=32, train_frequency=4, loss="huber",
    learning_starts=50_000, target_network_frequency=10_000, buffer_size=1_000_000, anneal_lr=False, adam_eps=1.5e-4,
    frame_size=84, convolutions=(32, 8, 4, 64, 4, 2, 64, 3, 1), hidden_sizes=(512,), layer_norm=False, calibrate=False,
    output_scale=1.0, eval_frequency=250_000, eval_epsilon=0.05, threads=0, end_e=0.1, exploration_fraction=0.02,
    learning_rate=2.5e-4, adam_betas=(0.9, 0.999), **PLAIN,
)
# fmt: on


def recipe(args: Args) -> dict:
    """The settings that replace Args' defaults for this environment and preset."""
    decay: dict = dict(weight_decay=12_000 / max(args.total_timesteps, 30_000))  # the less data, the more noise to fit
    if args.total_timesteps < 100_000:  # or the first large errors would shrink Adam's steps until the end
        decay["adam_betas"] = 0.9, 0.98
    return decay | (ATARI if is_atari(args) else {}) | (PAPER if args.preset == "paper" else {})


# ---- Network ----


class Network(nn.Module):
    """Q for every action at once, from inputs of `shape`: (D,) or (C, H, W). Any plain module can take its place."""

    def __init__(self, args: Args, shape: tuple, n_actions: int):
        super().__init__()
        self.encoder, width = make_encoder(args, shape)
        self.head = make_head(args, width, n_actions)

    def forward(self, x: Tensor) -> Tensor:  # (B, A)
        return self.head(self.encoder(x))


def make_encoder(args: Args, shape: tuple) -> tuple[nn.Module, int]:
    """All the hidden layers but the last, and how many features they give."""
    width, *image = shape
    norm = nn.LayerNorm if args.layer_norm else nn.Identity
    layers = sequential(args)
    if image:
        sizes = args.convolutions if image[0] == args.frame_size else (16, 3, 1)  # one layer for a tiny image
        with explain(f"--convolutions {sizes} do not fit an image of {image}", ValueError, RuntimeError):
            for channels, kernel, stride in np.reshape(sizes, (-1, 3)).tolist():
                layers.extend([nn.Conv2d(width, channels, kernel, stride), nn.ReLU(inplace=True)])
                width = channels
            width = layers(torch.zeros(shape)).numel()
        layers.extend([nn.Flatten(), norm(width)])
    for size in args.hidden_sizes[:-1]:
        layers.extend([nn.Linear(width, size), norm(size), nn.ReLU()])
        width = size
    return layers.to(memory_format=torch.channels_last), width


def make_head(args: Args, inputs: int, outputs: int, linear: Any = nn.Linear) -> nn.Module:
    """The last hidden layer and the output."""
    size = args.hidden_sizes[-1]
    norm = nn.LayerNorm if args.layer_norm else nn.Identity
    return sequential(args, linear(inputs, size), norm(size), nn.ReLU(), linear(size, outputs))


# ---- Policy and loss ----


def legal(scores: Tensor, illegal: Tensor | ndarray) -> Tensor:
    """Put illegal actions out of reach of any max or softmax: (B, A), (B, A) to (B, A)."""
    return scores.masked_fill(torch.as_tensor(illegal, device=scores.device), -1e30)


@torch.inference_mode()
def epsilon_greedy(model: Model, obs: ndarray, illegal: ndarray, epsilon: float, rng: Generator) -> tuple:
    """For each environment, a random legal action with probability epsilon or else the best, and whether it is not."""
    actions = rng.integers(illegal.shape[1], size=len(obs))
    if illegal.any():
        actions = (rng.random(illegal.shape) - illegal).argmax(1)
    if epsilon == 1:
        return actions, np.full(len(obs), True)
    best = np.where(illegal, -inf, model(obs).numpy(force=True)).argmax(1)
    actions = np.where(rng.random(len(obs)) < epsilon, actions, best)
    return actions, actions != best


def persist(envs: Envs, choice: tuple, chance: float, rng: Generator) -> tuple:
    """Repeat exploratory actions by chance. A long push finds what dithering cannot (arXiv:2006.01782)."""
    if not chance:
        return choice
    actions, explored = choice
    again = envs.explored & (rng.random(len(actions)) < chance) & ~envs.illegal[range(len(actions)), envs.actions]
    return np.where(again, envs.actions, actions), explored | again


def q_learning_error(q: Tensor, action: Tensor, reward: Tensor, discount: Tensor, next_q: Tensor) -> Tensor:
    """y - Q(s, a) for each transition, from Q(s, .) and Q'(s', .), both (B, A)."""
    y = reward + discount * next_q.amax(1)  # R + d max_a Q'(s', a)  (B,)
    return y - q.gather(1, action[:, None])[:, 0]  # (B,)


def td_loss(error: Tensor, kind: str) -> Tensor:
    """The squared or Huber penalty on each TD error: (B,) to (B,)."""
    return error.square() if kind == "mse" else F.huber_loss(error, torch.zeros_like(error), reduction="none")


# ---- Training ----


def train(args: Args, env_fn: Any = None, callback: Any = None) -> dict:
    """Train, and return what result.json holds. `callback(step, scores)` follows each evaluation; True stops."""
    args, env, device, rng = set_up(args, env_fn)
    online = Model(args, env.frame, env.n_actions).to(device)
    target = copy.deepcopy(online)
    optimizer = adam(args, online.parameters(), args.learning_rate)
    buffer = ReplayBuffer(args.buffer_size, args.num_envs, args.frame_stack, args.cut_returns, env, device, rng)
    state = dict(model=online, target=target, optimizer=optimizer, replay=buffer)  # what a checkpoint holds

    with catch_signals() as signals, closing(Envs(args, args.num_envs)) as envs, open_run(args, state, rng) as log:
        envs.reset(new_seed(rng))
        envs.send(*epsilon_greedy(online, envs.obs, envs.illegal, epsilon_at(args, log.step, log.horizon), rng))
        for step in range(log.step + args.num_envs, args.total_timesteps + args.num_envs, args.num_envs):
            if signals or log.done(args):
                break

            # Step and store.
            buffer.add(*envs.receive())
            log.count(step, envs.finished)

            # Act. Atari's emulators work on these actions while we learn.
            epsilon = log.latest["charts/epsilon"] = epsilon_at(args, step, log.horizon)
            choice = epsilon_greedy(online, envs.obs, envs.illegal, epsilon, rng)
            envs.send(*persist(envs, choice, args.persistence * epsilon, rng))

            if args.anneal_lr:
                anneal(optimizer, step / args.total_timesteps)
            n_step = round(towards_one(args.n_step, args.n_step_fraction, step / log.horizon))
            # Each environment took a step. Go through those after the warm-up, so that frequencies count steps.
            for t in range(max(step - args.num_envs, args.learning_starts) + 1, min(step, args.total_timesteps) + 1):
                if t == args.learning_starts + 1 and args.calibrate and not args.load_model:
                    calibrate(buffer, args.scale_by_rarity, online, target)
                if t % 200 == 0 and args.calibrate and args.rescale and env.frame.ndim == 1:
                    rescale(buffer, online, target)

                # Sample and learn.
                if t % args.train_frequency == 0:
                    indices = buffer.sample(args.batch_size)
                    obs, action, reward, discount, next_obs, illegal = buffer.batch(indices, n_step, args.gamma)
                    with torch.no_grad():
                        next_q = legal(target(next_obs), illegal)
                    q = online(obs, args.shift)
                    loss = td_loss(q_learning_error(q, action, reward, discount, next_q), args.loss).mean()
                    optimizer.zero_grad()
                    loss.backward()
                    if args.max_grad_norm:
                        nn.utils.clip_grad_norm_(online.parameters(), args.max_grad_norm)
                    optimizer.step()
                    log.updates += 1
                    log.latest |= {"losses/td_loss": loss, "losses/q_values": q}

                # Sync the target.
                if t % args.target_network_frequency == 0:
                    sync(target, online, args.tau)

            # Report, evaluate and save.
            if step % 1000 < args.num_envs or step >= args.total_timesteps:
                log.report()
            if log.evaluation_due(args) and not (envs.lone and envs.lengths[0]):
                with envs.paused():
                    evaluate_and_keep(args, online, log, signals, callback)
            if log.seconds() > log.saved_at + args.checkpoint_interval:
                save_checkpoint(args, state, rng, log)
        save_checkpoint(args, state, rng, log)
        envs.close()
        return finish(args, online, log, signals, callback)


def epsilon_at(args: Args, step: int, horizon: int) -> float:
    """1 in the warm-up, then from start_e to end_e."""
    done = min(step / (args.exploration_fraction * horizon), 1) if args.exploration_fraction else 1
    left = 1 - done if args.epsilon_decay == "linear" else (100 ** (1 - done) - 1) / 99
    return args.end_e + (args.start_e - args.end_e) * left if step >= args.learning_starts else 1


def towards_one(first: float, fraction: float, progress: float) -> float:
    """A schedule that goes from its first value to 1 over that fraction of the run. A fraction of 0 holds it."""
    return first + (1 - first) * min(progress / fraction, 1) if fraction else first


def adam(args: Args, weights: Any, learning_rate: float) -> Any:
    return torch.optim.AdamW(weights, learning_rate, args.adam_betas, args.adam_eps, args.weight_decay, fused=True)


def anneal(optimizer: Any, progress: float) -> None:
    """Lower the learning rate to a fiftieth as progress goes from 0 to 1."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * (1 - 0.98 * min(progress, 1))


def sync(target: nn.Module, online: nn.Module, tau: float) -> None:
    """theta' += tau (theta - theta')."""
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.data.lerp_(new.data, tau)


# ---- Speed ----


def sequential(args: Args, *layers: nn.Module) -> Any:
    fast = args.bfloat16 and args.observation != "vector" and torch.cpu.get_capabilities().get("avx512_bf16")
    return (MixedPrecision if fast else nn.Sequential)(*layers)


class MixedPrecision(nn.Sequential):
    """Train in bfloat16 (arXiv:1905.12322), but for the last layer: three digits cannot tell close actions apart."""

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self or [nn.Identity()]
        with torch.autocast("cpu", enabled=self.training):
            for layer in hidden:
                x = layer(x)
        return last(x.float())


# ---- Scales ----


class Model(nn.Module):
    """The network in the environment's units: stacked frames go in, and Q comes out in units of reward."""

    def __init__(self, args: Args, frame: ndarray, n_actions: int):
        super().__init__()
        self.scale = nn.Buffer(torch.tensor(args.output_scale))  # times a typical reward, once calibrated
        self.standardize = Standardize(frame, args.frame_stack)
        self.network = Network(args, self.standardize.shape, n_actions)

    def forward(self, obs: Tensor | ndarray, shift: int = 0) -> Tensor:  # (B, S, *frame) to (B, A)
        return self.network(random_shift(self.standardize(obs), shift)) * self.scale

    q_values = forward


class Standardize(nn.Module):
    """Turn stacked frames, (B, S, *frame), into a network's input: floats of (B, *shape), centred and scaled."""

    def __init__(self, frame: ndarray, stack: int):
        super().__init__()
        *image, width = frame.shape
        self.shape = stack * width, *image
        self.mean = nn.Buffer(torch.zeros(*image, stack * width))
        self.std = nn.Buffer(torch.full(() if image else self.shape, 255.0 if frame.dtype == np.uint8 else 1.0))

    def forward(self, obs: Tensor | ndarray) -> Tensor:
        x = torch.cat(torch.as_tensor(obs, device=self.std.device).unbind(1), -1)
        return x.float().sub_(self.mean).div_(self.std).movedim(-1, 1)


def random_shift(x: Tensor, most: int) -> Tensor:
    """Move each image by up to `most` pixels, so that its lesson holds nearby too (DrQ, arXiv:2004.13649)."""
    if not most or x.ndim < 4:
        return x
    framed = F.pad(x, [most] * 4, value=1)  # a frame that shows, or a moved state could pass for its neighbour
    views = framed.unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)  # (B, C, down, across, H, W)
    down, across = torch.randint(2 * most + 1, (2, len(x)), device=x.device)
    return views[torch.arange(len(x), device=x.device), :, down, across]


def calibrate(buffer: ReplayBuffer, by_rarity: bool, *models: Model) -> None:
    """Centre and scale the models' inputs by the warm-up's frames, and scale their outputs by a typical reward."""
    frames = buffer.tensor(buffer.frames[buffer.sample(1024)]).float()
    # An image gets one number. A vector's features go by their range, so that a rare 1 among 0s stays small.
    std = frames.var(0).mean().sqrt() if frames.ndim == 4 else (frames.amax(0) - frames.amin(0)).tile(buffer.stack) / 2
    sizes = np.abs(buffer.reward[buffer.reward != 0], dtype=float)
    typical = np.exp(np.log(sizes).mean()) if len(sizes) else 1  # a geometric mean, which no one penalty rules
    rarity = (max(len(sizes), 1) / buffer.ready.sum()) ** 0.5 if by_rarity else 1
    for model in models:
        model.standardize.mean[:] = frames.mean(0).tile(buffer.stack)
        model.standardize.std.copy_(std.where(std > 0, model.standardize.std))
        model.scale.mul_(typical * rarity)


def rescale(buffer: ReplayBuffer, *models: Model) -> None:
    """Widen the scale of any feature that now strays more than two units from its centre."""
    obs = buffer.obs(buffer.sample(256))
    for model in models:
        model.standardize.std.mul_((model.standardize(obs).abs().amax(0) / 2).clamp(min=1))


# ---- Replay ----


class ReplayBuffer:
    """A ring of frames for each environment, interleaved: the index after i is i + num_envs.

    Each frame is stored once; stacks and n-step returns are built when sampled. An index is `ready` once it also holds
    the action taken there. An episode's last frame and a ring's newest have none, so n-step windows stop at them.
    """

    def __init__(self, size: int, num_envs: int, stack: int, cut: bool, env: Any, device: Any, rng: Generator):
        require(size >= num_envs * (stack + 2), f"--buffer-size must be at least {num_envs * (stack + 2)}")
        require_memory(size * (env.frame.nbytes + env.n_actions + 19))
        self.num_envs, self.stack, self.cut, self.rng = num_envs, stack, cut, rng
        self.tensor = lambda array: torch.from_numpy(array).to(device, non_blocking=str(device).startswith("cuda"))
        self.size = size = size // num_envs * num_envs
        self.frames = np.zeros((size, *env.frame.shape), env.frame.dtype)
        self.illegal = np.zeros((size, env.n_actions), bool)
        self.action = np.zeros(size, int)
        self.reward = np.zeros(size, np.float32)
        self.age = np.zeros(size, np.int32)  # steps into the episode
        self.explored, self.terminal, self.ready = np.zeros((3, size), bool)
        self.newest = np.arange(-num_envs, 0)  # each ring's last written index
        self.used = 0  # no index from here on has been written

    def after(self, indices: ndarray, steps: Any) -> ndarray:
        return (indices + steps * self.num_envs) % self.size

    def add(self, env: ndarray, first: ndarray, before: tuple, after: tuple, *outcome: ndarray) -> None:
        """Store a step of these environments, of which `first` marks those that began an episode with it.

        `before` and `after` are frames and illegal actions. The outcome is action, explored, reward and terminal.
        """
        if first.any():
            self.write(env[first], 0, *(x[first] for x in before))
        last = self.newest[env]
        self.action[last], self.explored[last], self.reward[last], self.terminal[last] = outcome
        self.ready[last] = True
        self.write(env, self.age[last] + 1, *after)

    def write(self, env: ndarray, age: Any, frames: ndarray, illegal: ndarray) -> None:
        """Overwrite the rings' oldest frames, and retire the indices whose stacks began with them."""
        indices = self.newest[env] = self.after(self.newest[env], 1)
        self.age[indices], self.frames[indices], self.illegal[indices] = age, frames, illegal
        self.ready[self.after(indices, self.stack - 1)] = False
        self.used = max(self.used, indices.max() + 1)

    def sample(self, count: int) -> ndarray:
        """Ready indices, uniformly and with replacement."""
        indices = np.empty(0, int)
        while len(indices) < count:
            drawn = self.rng.integers(self.used, size=2 * count)
            indices = np.append(indices, drawn[self.ready[drawn]])
        return indices[:count]

    def obs(self, indices: ndarray) -> Tensor:
        """The stacks that end at these indices: (B, S, *frame). Early in an episode its first frame repeats."""
        back = np.maximum(np.arange(1 - self.stack, 1), -self.age[indices, None])  # (B, S)
        return self.tensor(self.frames.take(self.after(indices[:, None], back), 0))

    def batch(self, indices: ndarray, n_step: int, gamma: float) -> tuple:
        """s, a, R, d, s' and what is illegal in s'. R sums k <= n rewards, and d is gamma^k or 0 after a terminal."""
        window = self.after(indices, np.arange(n_step)[:, None])  # (n, B)
        taken = self.ready[window]
        taken[1:] &= ~self.terminal[window[:-1]]
        if self.cut:  # as in Watkins's Q(lambda), the policy does not answer for what follows exploration
            taken[1:] &= ~self.explored[window[1:]]
        taken = np.logical_and.accumulate(taken)
        k = taken.sum(0)
        reward = np.float32(gamma ** np.arange(n_step) @ (self.reward[window] * taken))
        discount = np.float32(gamma**k * ~self.terminal[self.after(indices, k - 1)])
        columns = map(self.tensor, [self.action[indices], reward, discount])
        last = self.after(indices, k)
        return self.obs(indices), *columns, self.obs(last), self.tensor(self.illegal.take(last, 0))

    def state_dict(self) -> dict:
        """Views of the arrays' used parts, not copies."""
        return {name: torch.from_numpy(x[: self.used]) for name, x in vars(self).items() if isinstance(x, ndarray)}

    def load_state_dict(self, state: dict) -> None:
        self.used = len(state["frames"])
        for name, saved in state.items():
            getattr(self, name)[: len(saved)] = saved.numpy()


# ---- Environments ----


def make_env(args: Args, watch: bool = False, games: int = 1) -> Any:
    """Build one environment. For Atari it is ALE's vector environment, which plays several `games` at once."""
    spec = find_spec(args)
    with explain(f"cannot build {args.env_id}", TypeError, match="unexpected keyword|required .* argument|gymnasium"):
        if is_atari(args):
            return AtariEnvs(args, spec.kwargs, games, watch)
        if watch:
            spec.kwargs["render_mode"] = "rgb_array"
        env = gym.make(spec, args.max_episode_steps or None, disable_env_checker=True)
    return FrameWrapper(env, args)


class FrameWrapper(gym.Wrapper):
    """Observations become frames, an action is a row of the table `actions`, and `info` holds only what is illegal."""

    def __init__(self, env: Any, args: Args):
        super().__init__(claim(env))
        self.to_frame = ToFrame(env.observation_space, args.observation, args.keep_text, args.frame_size)
        self.actions = action_table(env.action_space, args.action_bins, args.action_centres)
        self.frame, self.n_actions = self.to_frame.example, len(self.actions)
        self.observation_space = spaces.Box(0, 255, self.frame.shape, self.frame.dtype.type)
        self.action_space = spaces.Discrete(self.n_actions)
        self.masks = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        self.lone = args.num_envs == 1

    def reset(self, **kwargs: Any) -> Any:
        self.rng = self.lone and copy.deepcopy(self.np_random)  # from which this episode can begin again
        return self.observe(*self.env.reset(**kwargs))

    def step(self, action: int) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(copy.copy(self.actions[action]))
        frame, info = self.observe(obs, info)
        return frame, float(reward), terminated, truncated, info

    def observe(self, obs: Any, info: dict) -> tuple:
        mask = self.masks() if callable(self.masks) else find_mask(info, obs)
        return self.to_frame(obs), {} if mask is None else {"illegal": illegal_actions(mask, self.n_actions)}


def claim(env: Any) -> Any:
    """Refuse an environment that was handed over before."""
    core = getattr(env, "unwrapped", env)
    require(getattr(core, "claimed", 0) != id(core), "each call must make a new environment, not the same instance")
    core.claimed = id(core)
    return env


def find_mask(*places: Any) -> Any:
    for place in places:
        if isinstance(place, dict) and "action_mask" in place:
            return place["action_mask"]


def illegal_actions(mask: Any, n_actions: int) -> ndarray:
    """Where a mask is 0. No mask forbids nothing, and nor does one of all zeros, as an episode's last may be."""
    with explain(f"an action mask must have one entry for each of the {n_actions} actions", ValueError):
        allowed = np.ones(n_actions) if mask is None else np.reshape(mask, n_actions)
    return (allowed == 0) & allowed.any()


def action_table(space: Any, bins: int, centres: bool) -> Any:
    """Every action that the agent may choose: all those of an integer space, or a grid over a float one."""
    if isinstance(space, spaces.Discrete):
        return range(space.start, space.start + space.n)
    box: Any = spaces.flatten_space(space) if isinstance(space, spaces.MultiBinary) else space
    if isinstance(space, spaces.MultiDiscrete):
        box = spaces.Box(space.start, space.start + space.nvec - 1, dtype=int)  # type: ignore[type-var]
    require(isinstance(box, spaces.Box) and box.is_bounded(), f"actions must be discrete or bounded, not {space}")
    axes: list = []
    for low, high in zip(box.low.flat, box.high.flat, strict=True):
        edges = np.linspace(low, high, bins + centres)
        every = edges if box.dtype.kind == "f" else range(low, int(high) + 1)
        axes.append((edges[:-1] + edges[1:]) / 2 if centres else every)
    require(prod(map(len, axes)) <= 4096, f"{space} makes over 4096 actions: see --action-bins and --action-centres")
    return np.array(list(itertools.product(*axes)), space.dtype).reshape(-1, *space.shape)


class ToFrame:
    """Copies an observation into a frame: a vector (D,), or an image (H, W, C)."""

    def __init__(self, space: Any, kind: str, keep_text: bool, size: int):
        self.left_out = []
        if isinstance(space, spaces.Dict) and not keep_text:
            self.left_out = [key for key in space if space[key].shape is None and not parts_of(space[key])]
            space = spaces.Dict([(key, space[key]) for key in space if key not in self.left_out])
        high = np.max(getattr(space, "high", 1))
        if kind == "auto":
            kind = "vector" if not has_picture(space) else "board" if high < 128 else "image"
            message = f"{space} has a picture among its parts: wrap it to show just one, or give --observation vector"
            require(kind == "vector" or space.shape, message)
        self.space, self.kind, self.size = space, kind, size
        self.dtype = np.uint8 if space.dtype in (np.uint8, bool) else np.float32
        self.gain = 255 // int(high) if (kind, space.dtype) == ("board", np.uint8) or space.dtype == np.bool else 1
        with explain(f"cannot take the observation space {space} as {kind}", Exception):
            self.example = self(space.sample())
            require(self.example.ndim == 1 or len(space.shape) in (2, 3), "its shape does not fit")

    def __call__(self, obs: Any) -> ndarray:
        shape = self.space.shape
        obs = np.asarray(obs).reshape(shape) if shape else obs
        if self.kind == "vector":
            return np.array(spaces.flatten(self.space, obs), np.float32)
        image = np.atleast_3d(obs.astype(self.dtype) * self.gain)  # without the gain, resizing would round a 1 away
        if len(shape) == 3 and shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2]):
            image = image.transpose(1, 2, 0)  # the channels came first
        return resize(image.transpose(2, 0, 1)[None], self.size)[0] if max(image.shape[:2]) > 24 else image

    def __str__(self) -> str:
        return f"taken as {self.kind} {self.example.shape}" + f", leaving out {self.left_out}" * bool(self.left_out)


def parts_of(whole: Any) -> list:
    """What a Dict or Tuple space holds."""
    return list(whole.values() if isinstance(whole, spaces.Dict) else getattr(whole, "spaces", ()))


def has_picture(space: Any) -> bool:
    """An array with two sides of 8 or more is a picture if it shows two of four signs. A table of data does not."""
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or len(space.shape) not in (2, 3):
        return any(map(has_picture, parts_of(space)))
    side, high = sorted(space.shape)[-2], np.max(getattr(space, "high", 1))
    return side >= 8 and sum([side > 24, len(space.shape) == 3, np.dtype(space.dtype).kind != "f", high <= 255]) >= 2


def resize(images: ndarray, size: int) -> ndarray:
    """(N, C, H, W) to (N, size, size, C). The averages overlap, so a small object's place within a pixel shows."""
    return F.interpolate(torch.from_numpy(images), size, mode="bilinear", antialias=True).movedim(1, 3).numpy()


class AtariEnvs(AtariVectorEnv):
    """ALE's own threads skip 4 frames, take the brighter of the last two, and shrink it to a grey image."""

    def __init__(self, args: Args, kwargs: dict, games: int, watch: bool):
        kwargs |= dict(num_envs=games, stack_num=1, reward_clipping=False, autoreset_mode="SameStep")
        if args.max_episode_steps:
            kwargs["max_num_frames_per_episode"] = args.max_episode_steps * kwargs["frameskip"]
        side = max(84, args.frame_size)
        super().__init__(**kwargs, img_height=side, img_width=side)
        # ALE cannot render these games, so a twin in full colour plays the same seeds and actions.
        self.twin: Any = watch and AtariVectorEnv(**kwargs, img_height=210, img_width=160, grayscale=False)
        self.size = args.frame_size
        self.metadata = dict(render_fps=15)
        self.names = [action.name for action in self.ale.get_action_set()]
        self.actions = range(len(self.names))
        self.to_frame = ToFrame(spaces.Box(0, 255, (side, side), np.uint8), args.observation, False, self.size)
        self.frame, self.n_actions = self.to_frame.example, len(self.names)
        self.sticky = kwargs.get("repeat_action_probability", 0) > 0

    def reset(self, **kwargs: Any) -> Any:
        self.colour = self.twin and self.twin.reset(**kwargs)
        obs, info = super().reset(**kwargs)
        self.lives, self.presses = info["lives"], np.full(len(obs), 2 * self.sticky)
        return resize(obs, self.size), info

    def step_async(self, actions: ndarray) -> None:
        if "FIRE" in self.names:  # in place, so that replay holds what was done
            actions[self.presses > 0] = self.names.index("FIRE")
        self.colour = self.twin and self.twin.step(actions)
        self.send(actions)

    def step_wait(self) -> Any:
        obs, reward, terminated, truncated, info = self.recv()
        done = terminated | truncated
        lost = info["lost_life"] = (info["lives"] < self.lives) & ~done
        # Some games wait for FIRE after a lost life. Sticky actions can swallow one press, and ALE's own at a reset.
        self.presses = np.where(lost | done & self.sticky, 1 + self.sticky, self.presses - 1)
        self.lives = info["lives"]
        if "final_obs" in info:
            info["final_obs"] = resize(info["final_obs"], self.size)
        return resize(obs, self.size), reward, terminated, truncated, info

    def render(self) -> Any:
        return self.colour[0][0]


class Envs:
    """Environments that step together and restart by themselves, with stacks `obs`, (E, S, *frame), and `illegal`."""

    def __init__(self, args: Args, count: int, watch: bool = False):
        self.args, self.count, self.make = args, count, partial(make_env, args, watch)
        self.open()

    def open(self) -> None:
        kind: Any = AsyncVectorEnv if self.args.processes and self.count > 1 else SyncVectorEnv
        atari = is_atari(self.args)
        self.vector: Any = self.make(self.count) if atari else kind([self.make] * self.count, autoreset_mode="SameStep")
        self.concurrent = hasattr(self.vector, "step_async")
        self.lone = self.count == 1 and not atari
        self.all_legal = np.full((self.count, self.vector.single_action_space.n), False)

    def reset(self, seed: int | None) -> None:
        frames, info = self.vector.reset(seed=seed)
        self.obs = frames[:, None].repeat(self.args.frame_stack, 1)
        self.illegal = info.get("illegal", self.all_legal)
        self.returns, self.lengths = np.zeros((2, self.count))

    def send(self, actions: ndarray, explored: ndarray) -> None:
        self.actions, self.explored = actions, explored
        if self.concurrent:
            self.vector.step_async(actions)

    def receive(self) -> tuple:
        """The step, as ReplayBuffer.add takes it. `finished` maps each that ended to its raw return and its length."""
        outcome = self.vector.step_wait() if self.concurrent else self.vector.step(self.actions)
        frames, reward, terminated, truncated, info = outcome
        first, before = self.lengths == 0, (self.obs[:, -1], self.illegal)
        self.obs = np.append(self.obs[:, 1:], frames[:, None], 1)
        self.illegal = info.get("illegal", self.all_legal)
        illegal = self.illegal.copy()
        self.returns += reward
        self.lengths += 1
        self.finished = {}
        for i in (terminated | truncated).nonzero()[0]:  # the next episode has begun, and info holds the last one's end
            self.finished[i] = self.returns[i], self.lengths[i]
            self.obs[i], self.returns[i], self.lengths[i] = frames[i], 0, 0
            frames[i], illegal[i] = info["final_obs"][i], info.get("final_info", {}).get("illegal", self.all_legal)[i]
        require(isfinite(sum(reward.tolist())), "the environment gave a NaN or infinite reward")
        require(np.isfinite(before[0] + frames).all(), "the environment gave a NaN or infinite observation")
        reward = np.sign(reward) if self.args.clip_rewards else reward
        terminal = terminated | info.get("lost_life", False) & self.args.life_loss  # no value lies beyond it
        return np.arange(self.count), first, before, (frames, illegal), self.actions, self.explored, reward, terminal

    @contextmanager
    def paused(self) -> Any:
        """A lone environment makes way for another between two episodes, and then begins the second one again."""
        if self.lone:
            self.close()
        yield
        if self.lone:
            rng = self.vector.envs[0].rng
            self.open()
            self.vector.envs[0].np_random = rng
            self.reset(None)
            self.actions[self.illegal[0, self.actions]] = self.illegal.argmin()  # in case it began differently

    def close(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # of a step still under way
            self.vector.close()


def find_spec(args: Args) -> Any:
    """Look up --env-id, after importing its module or plugin, and add --env-kwargs."""
    module, _, name = args.env_id.rpartition(":")
    if args.env_id == "env_fn":
        require(args.env_fn, "this run's environment came from a function: give it to train or load_agent as env_fn")
        return gym.envs.registration.EnvSpec(name, lambda **_: args.env_fn())
    if module and hasattr(import_here(module), name):
        spec = gym.envs.registration.EnvSpec(name, args.env_id)
    else:
        if name not in gym.registry:
            for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=name.split("/")[0]):
                plugin.load()()
        spec = gym.envs.registration._find_spec(name)
    frameskip = {"frameskip": 4} if spec.entry_point == "ale_py.env:AtariEnv" else {}
    return replace(spec, order_enforce=False, kwargs=spec.kwargs | frameskip | parse_kwargs(args.env_kwargs))


def is_atari(args: Args) -> bool:
    """Whether this is a game that ALE's vector environment can play."""
    spec = find_spec(args)
    unusual = spec.kwargs.keys() & {"obs_type", "mode", "difficulty", "continuous"}
    return spec.entry_point == "ale_py.env:AtariEnv" and not unusual


def import_here(module: str) -> Any:
    """Import a module that is installed or lies in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with explain(f"cannot import {module} (if a package is missing, pip install it)", ModuleNotFoundError):
        return importlib.import_module(module)


# ---- Evaluation ----

EVAL_STEP_CAP = 27_000  # for episodes with no time limit; on Atari it is half an hour of play


def evaluate(args: Args, model: Any, video_name: Path, signals: Any = ()) -> dict:
    """Play --eval-episodes without noise. Each environment counts one episode a round, so short ones get no edge."""
    watch = args.render or args.capture_video
    count = 1 if watch or (args.num_envs == 1 and not is_atari(args)) else min(args.eval_episodes, 20)
    cap = args.max_episode_steps or find_spec(args).max_episode_steps or EVAL_STEP_CAP
    rng = np.random.default_rng([args.seed, 1])
    seed, model = new_seed(rng), copy.deepcopy(model).eval()
    episodes = []  # the return of each, and whether it met the cap
    with closing(Envs(args, count, watch)) as envs:
        for first in range(0, args.eval_episodes, count):
            envs.reset(seed + first)
            scores: dict = {}
            with screen(args, f"{video_name}-episode-{first}.mp4", envs.vector) as show:
                for _ in range(cap):
                    if watch:
                        show(envs.vector.render()[0])
                    envs.send(*epsilon_greedy(model, envs.obs, envs.illegal, args.eval_epsilon, rng))
                    envs.receive()
                    scores = envs.finished | scores
                    if len(scores) == count or signals:
                        break
            episodes += [(scores[i][0], False) if i in scores else (envs.returns[i], not signals) for i in range(count)]
    return summarize(episodes[: args.eval_episodes])


def summarize(episodes: list) -> dict:
    returns = [float(score) for score, _ in episodes]
    mean = float(np.mean(returns)) if returns else None
    stderr = float(np.std(returns, ddof=1) / len(returns) ** 0.5) if returns[1:] else None
    if capped := sum(capped for _, capped in episodes):
        tqdm.write(f"evaluation stopped {capped} episodes at the cap of {EVAL_STEP_CAP} steps")
    return dict(eval_return=mean, eval_stderr=stderr, eval_returns=returns, eval_capped=capped)


@contextmanager
def screen(args: Args, path: str, env: Any) -> Any:
    """Yield a function that sends a picture to the window, to the video, or to both."""
    fps = env.metadata.get("render_fps", 30)
    with ExitStack() as stack:
        if args.capture_video:
            import imageio.v2

            Path(path).parent.mkdir(exist_ok=True)
            video = stack.enter_context(imageio.v2.get_writer(path, fps=fps, macro_block_size=2))
        if args.render:
            import pygame

            clock = pygame.time.Clock()
            stack.callback(pygame.display.quit)

        def show(picture: ndarray) -> None:
            zoom = max(1, 480 // max(picture.shape))
            picture = (picture * 255 if picture.dtype.kind == "f" else picture).astype(np.uint8)
            picture = picture.repeat(zoom, 0).repeat(zoom, 1)
            if args.capture_video:
                video.append_data(picture)
            if args.render:
                window = pygame.display.get_surface() or pygame.display.set_mode(picture.shape[1::-1])
                pygame.surfarray.blit_array(window, picture.swapaxes(0, 1))
                pygame.display.flip()
                clock.tick(fps)
                if pygame.event.get(pygame.QUIT):
                    signal.raise_signal(signal.SIGINT)

        yield show


class Agent(nn.Module):
    """A trained model that takes batches of the environment's own observations, or of stacks with the oldest first."""

    def __init__(self, args: Args, model: Model, env: Any):
        super().__init__()
        self.args, self.model, self.env = args, model, env

    def encode(self, obs: Any) -> ndarray:
        with explain("the agent takes a batch of observations, such as [obs]", TypeError, ValueError, LookupError):
            stacks = obs if self.args.frame_stack > 1 else zip(obs)
            frames = [list(map(self.env.to_frame, stack)) for stack in stacks]
            return np.reshape(frames, (len(obs), self.args.frame_stack, *self.env.frame.shape))

    def q_values(self, obs: Any) -> ndarray:  # (B, A), legal or not
        return self.model.q_values(self.encode(obs)).numpy(force=True)

    def act(self, obs: Any, mask: Any = None) -> ndarray:
        """The environment's own greedy actions, among those that `mask`, (B, A), or the observation's own allows."""
        scores = self.model(self.encode(obs))
        if mask is None:
            mask = [find_mask(one[-1] if self.args.frame_stack > 1 else one) for one in obs]
        illegal = np.array([illegal_actions(one, self.env.n_actions) for one in mask])
        return np.array([self.env.actions[action] for action in legal(scores, illegal).argmax(1)])


def load_agent(path: str | Path, env_fn: Any = None, **flags: Any) -> Agent:
    """Open a saved model. Its environment is built once, for the spaces; `flags` override the saved settings."""
    args = make_args(**flags | {"evaluate": path}, env_fn=env_fn)
    env = inspect_env(args)
    model = Model(args, env.frame, env.n_actions).to(find_device(args.device))
    load(read(path), model=model)
    return Agent(args, model, env).eval().requires_grad_(False)


def inspect_env(args: Args) -> Any:
    """Try out one environment, and return it closed, for its `frame`, `to_frame`, `actions` and `n_actions`."""
    watch, new = args.render or args.capture_video, not (args.evaluate or args.resume)
    with closing(make_env(args, watch)) as env:
        if (new or watch) and not is_atari(args):
            api = "reset must take a seed and give (obs, info), and step (obs, one reward, terminated, truncated, info)"
            with explain(api, TypeError, ValueError, match="unpack|argument|scalar"):
                obs, info = env.env.reset(seed=0)
                env.step(np.argmin(env.observe(obs, info)[1].get("illegal", 0)))
            with explain(f"{args.env_id} cannot render to rgb_array", Exception):
                require(not watch or np.ndim(env.render()) == 3, "render gave no picture")
            if new:
                refuse_what_would_mislead(env, obs, args.observation)
    args.observation = env.to_frame.kind  # so that it is saved with the model
    return env


def refuse_what_would_mislead(env: Any, obs: Any, observation: str) -> None:
    """These would train without an error, and on other inputs than their owner thinks."""
    whole = env.to_frame.space
    for space, value in [(whole[key], obs[key]) for key in whole] if isinstance(whole, spaces.Dict) else [(whole, obs)]:
        whole_numbers = isinstance(space, spaces.Box) and not np.issubdtype(space.dtype, np.floating)
        require(not whole_numbers or np.array(value).dtype.kind != "f", f"{space} is given floats: declare float32")
    drifts = env.has_wrapper_attr("obs_rms") and env.get_wrapper_attr("update_running_mean")
    require(not drifts, "no model can hold NormalizeObservation's running statistics: drop it, as inputs are scaled")
    raw = hasattr(env.unwrapped, "ale") and env.frame.ndim == 3 and observation == "auto"
    require(not raw, "Atari's preprocessing takes no mode, difficulty or wrapper: --observation image goes without it")


# ---- The run's folder ----

FORMAT = 2


def set_up(args: Args, env_fn: Any) -> tuple:
    """Check the settings and name the run's folder. Also give a look at the environment, the device and a generator."""
    args = checked(replace(args, env_fn=env_fn or args.env_fn), args)
    require(not args.evaluate, "--evaluate plays a model; it cannot be trained with")
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    args.run_dir = args.run_dir or args.resume or "runs/" + re.sub(r"[^\w.-]", "_", name)
    env, device = inspect_env(args), find_device(args.device)
    print(f"{ALGORITHM} on {device}: {args}\nthe observation is {env.to_frame}")
    return args, env, device, seed_libraries(np.random.default_rng(args.seed))


def seed_libraries(rng: Generator) -> Generator:
    """Every other generator descends from `rng`, which is thus the only one to save."""
    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(new_seed(rng))
    return rng


def new_seed(rng: Generator) -> int:
    return int(rng.integers(2**30))


def find_device(name: str) -> torch.device:
    with explain(f"--device {name} is not available", Exception):
        found = torch.accelerator.current_accelerator(check_available=True) if name == "auto" else name
        return torch.zeros(1, device=found or "cpu").device


@contextmanager
def catch_signals() -> Any:
    """Collect Ctrl-C, SIGTERM and SIGHUP, so that a run can save between two steps. A second Ctrl-C does not wait."""
    signals: list = []

    def catch(number: int, _: Any) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)

    with ExitStack() as stack:
        with suppress(ValueError, AttributeError):  # only the main thread gets signals, and Windows has no SIGHUP
            for name in "SIGINT", "SIGTERM", "SIGHUP":
                number = getattr(signal, name)
                if name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # under nohup the run goes on
                    stack.callback(signal.signal, number, signal.signal(number, catch))
        yield signals


@contextmanager
def open_run(args: Args, state: dict, rng: Generator) -> Any:
    """Lock the run's folder, restore `state` and `rng` from its checkpoint or write the first, and yield a Logger."""
    if args.load_model and not args.resume:
        load(read(args.load_model), model=state["model"])
        state["target"].load_state_dict(state["model"].state_dict())
    folder = Path(str(args.run_dir))
    with ExitStack() as stack:
        with explain(f"cannot write to {folder}", OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(OSError), explain(f"{folder} is in use", filelock.Timeout):  # some disks have no locks
                stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False))
            ours = r"(args|result)\.json|episodes\.csv|(checkpoint|best|model(-\d+)?)\.pt|videos"
            used = any(re.fullmatch(ours, name) for name in os.listdir(folder))
            require(args.resume or not used, f"{folder} already holds a run: use --resume, or another --run-dir")
            log = Logger(args, folder, restore(args, state, rng) if args.resume else {}, stack)
        if not args.resume:
            save_checkpoint(args, state, rng, log)
        write(folder / "args.json", settings(args))
        if args.learning_starts >= args.total_timesteps:
            tqdm.write("this run ends before --learning-starts, so it will learn nothing")
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads or torch.get_num_threads())
        torch.set_flush_denormal(True)  # Adam's averages for idle units decay into them, and a CPU is slow on those
        stack.callback(torch.set_flush_denormal, False)
        try:
            yield log
        except UsageError as error:
            raise UsageError(f"stopped at step {log.step}: {error}") from error


class Logger:
    """The counters, and where they go: episodes.csv, TensorBoard, Weights & Biases and the progress bar."""

    def __init__(self, args: Args, folder: Path, saved: dict, stack: ExitStack):
        self.step = self.updates = self.episodes = self.evaluated = 0
        self.recent: list = []  # the last 10 returns
        self.horizon = args.total_timesteps  # what the schedules span, even once the run is extended
        self.name = os.urandom(16).hex()
        self.counters = list(vars(self))  # a checkpoint holds all of the above
        vars(self).update({name: saved["counters"][name] for name in self.counters if saved})
        self.saved_at = saved.get("seconds", 0)
        self.began = time.monotonic() - self.saved_at
        self.folder, self.stopped = folder, False
        module = sys.modules.get(args.env_id.partition(":")[0])
        files = dict(script=__file__, environment=str(getattr(module, "__file__", "")))
        self.code = {name: checksum(Path(file).read_bytes()) for name, file in files.items() if file.endswith(".py")}
        self.latest: dict = {}  # the next report logs the mean of each

        # Unbuffered and on this thread, a full disk is an error at once. SummaryWriter's thread can hang on it.
        self.csv = stack.enter_context(open(folder / "episodes.csv", "ab", 0))
        self.events = stack.enter_context(open(folder / f"events.out.tfevents.{time.time_ns()}", "ab", 0))
        self.event(file_version="brain.Event:2")
        if saved:  # what was logged after the checkpoint is about to happen again
            self.csv.truncate(min(self.csv.tell(), saved["log_sizes"]["episodes.csv"]))
            self.event(step=self.step + 1, session_log={"status": "START"})
        if not self.csv.seek(0, os.SEEK_END):
            self.csv.write(b"step,seconds,return,length\n")
        self.wandb: Any = None
        if args.track:
            import wandb

            with explain("--track", wandb.Error):
                where = args.wandb_entity, args.wandb_project_name, folder
                self.wandb = wandb.init(*where, id=self.name, name=folder.name, resume="allow", config=settings(args))
            stack.enter_context(self.wandb).define_metric("*", step_metric="global_step")
        tqdm.monitor_interval = 0  # no thread that outlives the run
        self.bar = stack.enter_context(tqdm(initial=self.step, total=args.total_timesteps, unit="step", disable=None))

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def event(self, **content: Any) -> None:
        RecordWriter(self.events).write(Event(wall_time=time.time(), **content).SerializeToString())

    def scalars(self, values: dict, row: str = "") -> None:
        with explain("cannot write the logs; the last checkpoint is unharmed", OSError):
            self.event(step=self.step, summary={"value": [dict(tag=tag, simple_value=values[tag]) for tag in values]})
            self.csv.write(row.encode())
        if self.wandb:
            self.wandb.log(values | {"global_step": self.step})

    def count(self, step: int, finished: dict) -> None:
        self.step = step
        for score, length in finished.values():
            self.episodes += 1
            self.recent = [*self.recent[-9:], float(score)]
            row = f"{step},{self.seconds():.2f},{score},{length:.0f}\n"
            self.scalars({"charts/episodic_return": score, "charts/episodic_length": length}, row)

    def on_target(self, args: Args) -> bool:
        return args.target_return is not None and len(self.recent) == 10 and sum(self.recent) / 10 >= args.target_return

    def done(self, args: Args) -> bool:
        won = self.on_target(args) and not args.eval_episodes  # or else an evaluation must confirm it
        return self.stopped or won or 0 < args.total_episodes <= self.episodes

    def evaluation_due(self, args: Args) -> bool:
        every = args.eval_frequency or inf
        due = self.step // every > self.evaluated // every or self.on_target(args)
        return due and args.eval_episodes > 0 and self.step < args.total_timesteps

    def report(self) -> None:
        means = {tag: torch.as_tensor(value).float().mean().item() for tag, value in self.latest.items()}
        require(isfinite(sum(means.values())), "the loss is NaN or infinite")
        self.scalars(means | {"charts/SPS": self.step / self.seconds()})
        self.bar.set_postfix_str(recent := f"return {np.mean(self.recent or np.nan):.4g}", refresh=False)
        self.bar.update(self.step - self.bar.n)
        if self.bar.disable and self.step % 10_000 < 1000:  # no terminal to draw on
            print(f"step {self.step}: {recent}", flush=True)


@cache
def checksum(source: bytes) -> str:
    """Of code without its comments and layout, so that a report can tell two versions apart."""
    return f"{zlib.crc32(ast.unparse(ast.parse(source)).encode()):08x}"


def evaluate_and_keep(args: Args, model: nn.Module, log: Logger, signals: list, callback: Any) -> dict:
    """Evaluate during a run: log the score, and save the model if it is the best so far."""
    if not args.eval_episodes or signals:
        return {}
    result = evaluate(args, model, log.folder / f"videos/step-{log.step}", signals)
    score, best = result["eval_return"], log.folder / "best.pt"
    if not signals:
        log.evaluated = log.step
        log.scalars({"eval/episodic_return": score})
        tqdm.write(f"step {log.step}: evaluation return {score:.4g}")
        saved = pack(args, model, log.step) | {"eval_return": score}
        if not best.exists() or score >= read(best)["eval_return"]:
            write(best, saved)
        if args.keep_models:
            write(log.folder / f"model-{log.step}.pt", saved)
        log.stopped = log.stopped or (callback and callback(log.step, result))
        if log.on_target(args) and score < args.target_return:
            log.recent = []  # these weights are worse than those that played, so wait for 10 more episodes
        log.stopped = log.stopped or log.on_target(args)
    return result


def finish(args: Args, model: nn.Module, log: Logger, signals: list, callback: Any) -> dict:
    """Evaluate the final model and write result.json; after a signal, say how to go on and leave."""
    scores = evaluate_and_keep(args, model, log, signals, callback)
    log.bar.close()
    if signals:
        with suppress(OSError):  # the terminal may be gone
            print(f"stopped at step {log.step}; go on with:", command(args, "--resume", log.folder), flush=True)
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])
    path = log.folder / "result.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    result = (earlier if earlier.get("steps") == log.step else summarize([])) | scores  # the same model keeps its score
    result |= dict(format=FORMAT, algorithm=ALGORITHM, args=settings(args), seconds=log.seconds())
    result |= dict(steps=log.step, updates=log.updates, episodes=log.episodes, code=log.code)
    cpu, device = torch.cpu.get_capabilities().get("cpu_name"), str(find_device(args.device))
    result["hardware"] = dict(platform=platform.platform(), cpu=cpu, cores=os.cpu_count(), device=device)
    packages = "torch", "gymnasium", "ale-py", "numpy", "tyro", "tensorboard", "tqdm"
    result["versions"] = {name: importlib.metadata.version(name) for name in packages} | {"python": sys.version}
    hparams = {name: value if isinstance(value, int | float) else str(value) for name, value in settings(args).items()}
    for part in summary.hparams(hparams, {"eval/episodic_return": None}):
        log.event(summary=part)
    write(path, result)
    print(f"{log.step} steps in {log.seconds():.0f} s; final evaluation return {result['eval_return']}")
    print("replay it with:", command(args, "--evaluate", log.folder / "model.pt"))
    return json.loads(path.read_text())


def pack(args: Args, model: nn.Module, step: int) -> dict:
    """What a model's file holds."""
    require(all(weight.isfinite().all() for weight in model.parameters()), "the weights are NaN or infinite")
    return dict(format=FORMAT, algorithm=ALGORITHM, args=settings(args), step=step, model=model.state_dict())


def save_checkpoint(args: Args, state: dict, rng: Generator, log: Logger) -> None:
    model = pack(args, state["model"], log.step)
    saved = model | {name: part.state_dict() for name, part in state.items()}
    saved |= dict(counters={name: getattr(log, name) for name in log.counters}, rng=rng.bit_generator.state)
    write(log.folder / "checkpoint.pt", saved | dict(seconds=log.seconds(), log_sizes={"episodes.csv": log.csv.tell()}))
    write(log.folder / "model.pt", model)
    log.saved_at = log.seconds()


def restore(args: Args, state: dict, rng: Generator) -> dict:
    saved = read(f"{args.resume}/checkpoint.pt")
    free = "total|target_ret|eval_|render|capture|keep_m|checkp|resume|run_dir|device|cuda|threads|process|track|wandb"
    for name, value in saved["args"].items():
        same = tidy(name, value) == getattr(args, name)
        require(same or re.match(free, name), f"--resume cannot change --{name.replace('_', '-')}")
    load(saved, **state)
    rng.bit_generator.state = saved["rng"]
    seed_libraries(rng)
    return saved


def load(saved: dict, **parts: Any) -> None:
    """Give each part its saved state. Format 1 has a module's tensors in today's order, under other names."""
    with explain("the saved model does not fit this environment and network", RuntimeError, ValueError):
        for name, part in parts.items():
            if isinstance(part, nn.Module) and saved["format"] == 1:
                saved[name] = dict(zip(part.state_dict(), saved[name].values(), strict=True))
            part.load_state_dict(copy.deepcopy(saved[name]) if "optimizer" in name else saved[name])  # it keeps them


def read(path: str | Path) -> dict:
    """Open a model or checkpoint of this script's, without running any code in it."""
    with explain(f"cannot read {path} as a model or checkpoint", Exception), zipfile.ZipFile(path) as archive:
        require(not archive.testzip(), "it is damaged")
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        require(saved.get("algorithm") == ALGORITHM, f"it belongs to {saved.get('algorithm', 'another program')}")
        require(saved["format"] <= FORMAT, f"it has format {saved['format']}, which needs a newer script")
    if saved["format"] == 1:  # fill in what that release decided
        old, images = saved["args"], any(weight.ndim == 4 for weight in saved["model"].values())
        old |= dict(observation="image" if images else "vector", keep_text=True, rescale=False, **PLAIN)
        old |= dict(start_e=old.get("start_e", 0.0), cut_returns=not old["clip_rewards"])  # on Atari they are clipped
        old |= dict(action_centres=True) if "action_bins" in old else {}
    return saved


def write(path: Path, content: dict) -> None:
    """Replace a .json or .pt file whole or not at all."""
    draft = Path(f"{path}.part")
    try:
        with draft.open("wb") as file:
            if path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file)
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        draft.unlink(missing_ok=True)
        raise UsageError(f"cannot write {path}; the last good one is kept: {error.__context__ or error}") from error


# ---- Flags and errors ----


class UsageError(ValueError):
    """A fault that the user can mend, shown as one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


@contextmanager
def explain(message: str, *kinds: Any, match: str = "") -> Any:
    """Turn these kinds of exception into a UsageError, if their text has `match` in it."""
    try:
        yield
    except kinds as error:
        require(not re.search(match, str(error)), f"{message}: {error}")
        raise


def require_memory(size: int) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else size
    require(size <= memory, f"--buffer-size does not fit in memory: {size / 2**30:.1f} of {memory / 2**30:.1f} GiB")


def parse_kwargs(text: Any) -> dict:
    with explain(f"--env-kwargs must be a JSON object or a dict of plain values, not {text}", Exception):
        with suppress(json.JSONDecodeError):
            return {**json.loads(str(text))}
        return {**ast.literal_eval(str(text))}


def settings(args: Args) -> dict:
    """What can be saved."""
    return {name: value for name, value in vars(args).items() if name != "env_fn"}


def tidy(name: str, value: Any) -> Any:
    """A setting in its plain form, if it is in range."""
    flag, kind = "--" + name.replace("_", "-"), Args.__annotations__[name]
    if name == "env_kwargs":
        value = parse_kwargs(value)
        text = json.dumps(value, default=str)
        return text if json.loads(text) == value else repr(value)  # JSON has no tuples
    value = np.array(str(value) if isinstance(value, Path) else value).tolist()  # no Path or NumPy type is left
    if get_origin(kind) is Literal:
        require(value in get_args(kind), f"{flag} must be one of {get_args(kind)}, not {value}")
    if get_origin(kind) is Annotated:
        base, low, high, *_ = get_args(kind)
        fits = [low <= number <= high and isfinite(number) for number in np.ravel(value)]
        require(fits and all(fits), f"{flag} must be from {low} to {high}, not {value}")
        require(base is not int or value % 1 == 0, f"{flag} must be a whole number, not {value}")
        return base(value)
    return tuple(value) if isinstance(value, list) else value


def checked(args: Args, given: Args) -> Args:
    """A tidy copy of settings that agree with each other. Only a flag in `given`, never a file, may name code."""
    if args.env_fn:
        args = replace(args, env_id="env_fn", env_kwargs="{}")
    module = ":" in args.env_id and args.env_id != given.env_id
    text = re.search("['\"]", repr([*parse_kwargs(args.env_kwargs).values()])) and args.env_kwargs != given.env_kwargs
    require(not (module or text), f"the saved environment could run code. If you trust it, add: {env_flags(args)}")
    args = Args(**{name: tidy(name, value) for name, value in settings(args).items()}, env_fn=args.env_fn)
    elsewhere = args.resume and args.run_dir and Path(args.run_dir).resolve() != Path(args.resume).resolve()
    require(not elsewhere, "--resume cannot change --run-dir")
    require(args.buffer_size >= args.batch_size, f"--buffer-size must be at least {args.batch_size}, the batch's size")
    shown = args.render or args.capture_video or args.evaluate
    require(args.eval_episodes or not shown, "--render, --capture-video and --evaluate need --eval-episodes above 0")
    require(not (args.evaluate and (args.resume or args.load_model)), "--evaluate takes no --resume or --load-model")
    found = importlib.util.find_spec
    require(not args.render or found("pygame"), "--render needs: pip install pygame-ce")
    require(not args.capture_video or found("imageio_ffmpeg"), '--capture-video needs: pip install "imageio[ffmpeg]"')
    require(not args.track or found("wandb"), "--track needs: pip install wandb")
    return args


def defaults(given: Args) -> dict:
    """What stands for flags that were not given: a resumed run's settings, a saved model's, or else the recipe."""
    if given.resume:
        saved = read(f"{given.resume}/checkpoint.pt")["args"] | {"run_dir": given.resume}
    elif model := given.evaluate or given.load_model:
        saved = read(model)["args"]
        for name in "run_dir resume load_model evaluate render capture_video device track exp_name".split():
            del saved[name]
        saved["eval_episodes"] = saved["eval_episodes"] or (Args.eval_episodes if given.evaluate else 0)
    else:
        return recipe(given)
    require(given.preset in ("fast", saved["preset"]), f"--preset cannot change the saved settings ({saved['preset']})")
    require(saved.keys() <= settings(given).keys(), "those settings were saved by another script")
    return saved


def make_args(**flags: Any) -> Args:
    """The settings that the command line would make of these flags."""
    return checked(Args(**defaults(Args(**flags)) | flags), Args(**flags))


def env_flags(args: Args) -> str:
    return shlex.join(["--env-id", args.env_id, "--env-kwargs", str(args.env_kwargs)])


def command(args: Args, flag: str, path: Path) -> str:
    if args.env_fn:
        return (
            f"load_agent({str(path)!r}, env_fn)"
            if path.is_file()
            else f"train(make_args(resume={str(path)!r}), env_fn)"
        )
    return shlex.join([sys.executable, __file__, flag, str(path)]) + " " + env_flags(args)


def main() -> None:
    try:
        # The first pass finds the environment, preset or saved run that the second, and --help, take defaults from.
        given = tyro.cli(Args, args=[word for word in sys.argv[1:] if word not in ("-h", "--help")])
        args = checked(tyro.cli(Args, default=Args(**defaults(given))), given)
        if args.evaluate:
            torch.set_num_threads(args.threads or torch.get_num_threads())
            path = Path(args.evaluate)
            print(json.dumps(evaluate(args, load_agent(path, **vars(args)).model, path.parent / "videos" / path.stem)))
        else:
            train(args)
    except (UsageError, gym.error.Error) as error:
        sys.exit("error: " + " ".join(str(error).split()))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
