# /// script
# requires-python = "==3.14.*"
# dependencies = ["ale-py", "filelock", "gymnasium>=1.4", "numpy", "opencv-python-headless", "pydantic",
#                 "tensorboard", "torch>=2.11", "tqdm", "tyro>=1.0"]
# ///
"""Rainbow: DQN with double Q-learning, a dueling head, noisy layers, prioritized replay, n-step returns and C51.

The network gives each action a distribution p(s, a) over returns z_1 ... z_N, whose mean is Q(s, a). With p' from the
target network, R the n-step reward and d the discount (gamma^k after k steps, 0 after a terminal state):

    a*   = argmax_a Q(s', a)
    m    = the distribution that puts p'_j(s', a*) on R + d z_j, projected onto z
    loss = w KL(m || p(s, a)), where w is the importance-sampling weight

Hessel et al. 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning", arXiv:1710.02298.

    python rainbow_c51.py --env-id PongNoFrameskip-v4 --run-dir runs/pong
    python rainbow_c51.py --evaluate runs/pong/model.pt --capture-video

Shapes: B batch, E environments, S stacked frames, A actions, N atoms. A frame is (D,) or (H, W, C).
"""

import ast
import copy
import itertools
import json
import os
import random
import re
import shlex
import signal
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from zipfile import ZipFile

import filelock
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from ale_py import AtariVectorEnv
from gymnasium import spaces, vector
from gymnasium.envs.registration import EnvSpec, _find_spec
from numpy import ndarray
from numpy.random import Generator
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, TypeAdapter, ValidationError, with_config
from torch import Tensor, nn, optim
from torch.utils._pytree import tree_leaves
from torch.utils.tensorboard import SummaryWriter, summary
from tqdm import tqdm

# ---- Arguments ----

ALGORITHM = "rainbow_c51"
PARSE_1E6 = tyro.constructors.PrimitiveConstructorSpec(1, "INT", lambda s: float(*s), np.isreal, lambda n: [str(n)])
NonNegativeInt = Annotated[int, Field(ge=0), PARSE_1E6]  # on the command line, 1e6 is a valid integer
PositiveInt = Annotated[NonNegativeInt, Field(gt=0)]
Size = Annotated[PositiveInt, Field(le=16_384)]
SmallSize = Annotated[Size, Field(le=512)]
UnitFloat = Annotated[float, Field(ge=0, le=1)]


@with_config(extra="forbid", allow_inf_nan=False)
@dataclass(frozen=True, init=False)
class Args:
    """Train Rainbow. Frequencies are in agent steps, summed over environments."""

    env_id: str = "CartPole-v1"  # a gymnasium id, module:Name-v0 or module:Class
    env_kwargs: Annotated[str, BeforeValidator(str)] = "{}"  # environment arguments, as JSON or a Python dict
    preset: Literal["fast", "paper", "data-efficient"] = "fast"  # a set of defaults; explicit flags override it
    seed: NonNegativeInt = 1
    total_timesteps: PositiveInt = 150_000
    num_envs: Size = 8  # environments that step together
    processes: bool = False  # step each environment in a subprocess, for slow simulators

    double: bool = True  # the online network selects the next action, and the target network evaluates it
    dueling: bool = True  # separate value and advantage streams
    noisy: bool = True  # explore with learned weight noise
    noisy_sigma: NonNegativeFloat = 0.1  # initial noise scale
    noisy_lr_scale: NonNegativeFloat = 0.03  # learning-rate multiplier for the noise scales
    distributional: bool = True  # learn a return distribution (C51) instead of its mean
    n_atoms: Annotated[SmallSize, Field(ge=2)] = 17  # points of the support
    v_min: float | None = None  # lowest atom; by default the support grows to cover the returns
    v_max: float | None = None  # highest atom
    prioritized: bool = True  # sample transitions in proportion to error^alpha
    prioritized_replay_alpha: UnitFloat = 0.5  # priority exponent; 0 is uniform
    prioritized_replay_beta: UnitFloat = 0.5  # initial importance-sampling exponent
    prioritized_replay_beta_fraction: UnitFloat = 1.0  # fraction of the run over which beta rises to 1; 0 is constant
    prioritized_replay_eps: PositiveFloat = 1e-6  # added to each error, so that every transition can be drawn
    optimizer: Literal["adam", "laprop"] = "adam"  # LaProp normalizes each gradient before the momentum, Adam after

    gamma: UnitFloat = 0.99  # discount factor
    n_step: SmallSize = 6  # length of multi-step returns
    cut_returns: bool = True  # truncate a return before an exploratory action, as in Watkins's Q(lambda)
    loss: Literal["mse", "huber"] = "mse"  # loss on the TD error, with --no-distributional
    learning_rate: PositiveFloat = 3e-3
    anneal_lr: bool = True  # decay the learning rate linearly to 2% over the run
    adam_betas: tuple[UnitFloat, UnitFloat] = (0.9, 0.99)
    adam_eps: PositiveFloat = 1e-8
    max_grad_norm: NonNegativeFloat = 0.0  # 0 disables clipping
    batch_size: Size = 128
    buffer_size: PositiveInt = 100_000  # replay capacity in frames
    learning_starts: NonNegativeInt = 2_000  # random warm-up steps before the first update
    train_frequency: PositiveInt = 12  # steps between updates
    target_network_frequency: PositiveInt = 200  # steps between target syncs
    tau: UnitFloat = 1.0  # target update rate; 1 is a hard copy
    start_e: UnitFloat = 1.0  # initial epsilon
    end_e: UnitFloat = 0.0  # final epsilon
    exploration_fraction: UnitFloat = 0.5  # fraction of the run over which epsilon decays
    epsilon_decay: Literal["linear", "exponential"] = "linear"
    persistence: UnitFloat = 0.97  # an exploratory action repeats with this probability while epsilon > 0.75

    hidden_sizes: Annotated[tuple[Size, ...], Field(min_length=1)] = (128, 128)
    convolutions: tuple[Size, ...] = (16, 4, 2, 32, 4, 2, 32, 3, 2)  # channels, kernel size and stride per layer
    layer_norm: bool = True
    calibrate: bool = True  # scale observations and Q-values by statistics of the replay buffer
    output_scale: PositiveFloat = 1.0  # multiplier on the network's output, with --no-distributional
    observation: Literal["auto", "vector", "image", "board"] = "auto"  # a board is an image rescaled to 0..255
    frame_size: SmallSize = 42  # images larger than 24 pixels are resized to this
    shift: Annotated[NonNegativeInt, Field(le=64)] = 1  # random-shift image augmentation, in pixels
    frame_stack: SmallSize = 1
    action_bins: Size = 5  # grid points per dimension of a continuous action space
    max_episode_steps: NonNegativeInt = 0  # 0 keeps the environment's time limit
    clip_rewards: bool = False  # train on the sign of each reward
    life_loss: bool = True  # on Atari, store a lost life as a terminal state

    target_return: float | None = None  # stop when 10 training episodes, and then an evaluation, average this
    total_episodes: NonNegativeInt = 0  # stop after this many episodes; 0 disables
    eval_frequency: NonNegativeInt = 50_000  # 0 evaluates only at the end
    eval_episodes: NonNegativeInt = 20  # 0 disables evaluation
    eval_epsilon: UnitFloat = 0.0
    render: bool = False  # show evaluation episodes in a window
    capture_video: bool = False  # record evaluation episodes as MP4
    keep_models: bool = False  # save the model at every evaluation
    exp_name: str = Path(__file__).stem
    run_dir: Path | None = None  # output directory; by default a new one under runs/
    checkpoint_interval: NonNegativeFloat = 600.0  # seconds
    resume: Path | None = None  # run directory to continue
    load_model: Path | None = None  # model file that initializes a new run
    evaluate: Path | None = None  # model file to evaluate instead of training
    device: str = "auto"  # cpu, cuda, cuda:N, mps, or auto for CUDA if there is one
    threads: NonNegativeInt = 1  # torch CPU threads; 0 keeps torch's default
    bfloat16: bool = False  # train the image encoder in bfloat16, on a CPU that has instructions for it
    cuda_graphs: bool = False  # on a GPU, replay each update as a CUDA graph; see make_graphed
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "onefile-rl"
    wandb_entity: str | None = None

    def __init__(self, **flags: Any):
        """Validate `flags`. For the others, a preset or a saved file replaces the defaults above."""
        validate = TypeAdapter(Args).validate_python
        with raise_as_usage_error("invalid arguments", ValidationError):
            vars(self).update(vars(validate(get_defaults(validate(flags), flags) | flags)))


make_args = Args
# fmt: off
PLAIN = dict(cut_returns=False, persistence=0, adam_betas=(0.9, 0.999), learning_rate=1e-3, shift=0)
PAPER = PLAIN | dict(
    total_timesteps=100_000, n_step=3, anneal_lr=False, layer_norm=False, calibrate=False, start_e=0, noisy_sigma=0.5,
    noisy_lr_scale=1, n_atoms=51, prioritized_replay_beta=0.4, prioritized_replay_beta_fraction=1, max_grad_norm=10,
)
ATARI = PLAIN | dict(
    total_timesteps=700_000, num_envs=16, learning_starts=6_000, frame_stack=4, clip_rewards=True, gamma=0.97,
    n_step=5, batch_size=64, train_frequency=16, target_network_frequency=640, hidden_sizes=(128,), n_atoms=31,
    exploration_fraction=0.04, eval_frequency=0, eval_episodes=10, eval_epsilon=0.001, noisy_sigma=0.03,
    prioritized_replay_beta_fraction=0, output_scale=0.03,
)
ATARI_PAPER = ATARI | PAPER | dict(
    total_timesteps=50_000_000, gamma=0.99, batch_size=32, train_frequency=4, learning_starts=20_000,
    target_network_frequency=8_000, buffer_size=1_000_000, learning_rate=6.25e-5, adam_eps=1.5e-4, v_min=-10, v_max=10,
    frame_size=84, convolutions=(32, 8, 4, 64, 4, 2, 64, 3, 1), hidden_sizes=(512,), eval_frequency=250_000,
    threads=0, output_scale=1, exploration_fraction=0.00125,  # 250,000 frames, for --no-noisy
)
DATA_EFFICIENT = dict(
    total_timesteps=100_000, num_envs=1, n_step=20, train_frequency=1, learning_starts=1_600, buffer_size=110_000,
    target_network_frequency=2_000, learning_rate=1e-4, noisy_sigma=0.1, convolutions=(32, 5, 5, 64, 5, 5),
    hidden_sizes=(256,), eval_frequency=10_000, exploration_fraction=0.625,
)
# fmt: on


def get_preset(args: Args) -> Json:
    fast, paper = (ATARI, ATARI_PAPER) if is_atari(get_env_spec(args)) else ({}, PAPER)
    preset = {"fast": fast, "paper": paper, "data-efficient": paper | DATA_EFFICIENT}[args.preset]
    exploration = {} if args.noisy else dict(start_e=1, end_e=0.01)
    return preset | exploration | (dict(adam_eps=1e-15) if args.optimizer == "laprop" else {})


# ---- Network ----


class Network(nn.Module):
    """Maps inputs of `shape`, (D,) or (C, H, W), to (B, A, N) logits. Any nn.Module can replace it."""

    def __init__(self, args: Args, shape: tuple[int, ...], action_count: int):
        super().__init__()
        self.atom_count = args.n_atoms if args.distributional else 1
        self.encoder, width = make_encoder(args, shape)
        linear = partial(NoisyLinear, sigma=args.noisy_sigma) if args.noisy else nn.Linear
        self.advantage = make_head(args, width, action_count * self.atom_count, linear)
        self.value = make_head(args, width, self.atom_count, linear) if args.dueling else None
        self.uses_bfloat16 = args.bfloat16 and len(shape) > 1 and torch.cpu.get_capabilities().get("avx512_bf16")

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu") if self.uses_bfloat16 and self.training else nullcontext():
            features = self.encoder(x).float()  # the heads need float32 to tell close actions apart
        logits = self.advantage(features).view(len(x), -1, self.atom_count)
        if self.value:
            return logits + (self.value(features)[:, None] - logits.mean(1, keepdim=True))  # V + A - mean A
        return logits


class NoisyLinear(nn.Linear):
    """y = (mu + sigma * f(e_out) f(e_in)^T) x, with new noise at each call and none in evaluation."""

    def __init__(self, in_features: int, out_features: int, sigma: float):
        super().__init__(in_features, out_features)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / in_features**0.5))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / in_features**0.5))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        e = torch.randn(self.in_features + self.out_features, device=x.device)
        e_out, e_in = e.abs().sqrt().copysign(e).split_with_sizes(self.weight.shape)  # f(e)
        weight = self.weight.addcmul(self.weight_sigma, e_out.outer(e_in))
        return F.linear(x, weight, self.bias.addcmul(self.bias_sigma, e_out))


def make_encoder(args: Args, shape: tuple[int, ...]) -> tuple[nn.Module, int]:
    """Return every hidden layer but the last, and their output width."""
    width, *image_size = shape
    layers, norm = nn.Sequential(), nn.LayerNorm if args.layer_norm else nn.Identity
    if image_size:
        convolutions = args.convolutions if max(image_size) > 24 else (16, 3, 1)
        for channels, kernel_size, stride in itertools.batched(convolutions, 3, strict=True):
            layers.extend([nn.Conv2d(width, channels, kernel_size, stride), nn.ReLU(inplace=True)])
            width = channels
        width = layers(torch.zeros(shape)).numel()
        layers.extend([nn.Flatten(), norm(width)])
    for size in args.hidden_sizes[:-1]:
        layers.extend([nn.Linear(width, size), norm(size), nn.ReLU()])
        width = size
    return layers.to(memory_format=torch.channels_last), width


def make_head(args: Args, width: int, output_count: int, linear: Callable[..., nn.Module] = nn.Linear) -> nn.Module:
    """Return the last hidden layer and the output layer."""
    size, norm = args.hidden_sizes[-1], nn.LayerNorm if args.layer_norm else nn.Identity
    return nn.Sequential(linear(width, size), norm(size), nn.ReLU(), linear(size, output_count))


class Model(nn.Module):
    """The network in environment units: (B, S, *frame) observations in, (B, A) Q-values out."""

    def __init__(self, args: Args, env: EnvAdapter):
        super().__init__()
        self.normalizer, self.output_scale = Normalizer(args, env.frame), args.output_scale
        # Each input's gain starts at 0.1 and grows if the feature matters, which slows the memorization of noise.
        self.gain = nn.Parameter(self.normalizer.scale / 10) if self.normalizer.has_log_tails else 1
        self.network = Network(args, self.normalizer.output_shape, len(env.actions))
        self.atom_count = args.n_atoms if args.distributional else 1
        low, high = args.v_min or -1e-8, args.v_max or 1e-8  # without these flags, widen_support moves the bounds
        require(low < high and (args.v_min is None) == (args.v_max is None), "give --v-min below --v-max, or neither")
        self.support = nn.Buffer(torch.linspace(low, high, self.atom_count), persistent=args.v_min is None)  # z

    def compute_logits(self, observation: Tensor, max_shift: int = 0) -> Tensor:
        """Return (B, A, N) logits, or (B, A) Q-values without C51."""
        x = shift_randomly(self.gain * self.normalizer(observation), max_shift)
        logits = self.network(x).view(len(x), -1, self.atom_count)
        return logits if self.atom_count > 1 else logits[..., 0] * (self.output_scale * self.normalizer.reward_scale)

    def compute_mean(self, logits: Tensor) -> Tensor:  # Q = sum_i p_i z_i
        return logits.softmax(-1) @ self.support if self.atom_count > 1 else logits

    def forward(self, observation: Tensor) -> Tensor:
        return self.compute_mean(self.compute_logits(observation))

    @torch.inference_mode()
    def predict(self, observation: ndarray) -> ndarray:
        return self(torch.as_tensor(observation, device=self.normalizer.scale.device)).numpy(force=True)


def shift_randomly(x: Tensor, max_shift: int) -> Tensor:
    """Translate each image by up to `max_shift` pixels (DrQ, arXiv:2004.13649)."""
    if not max_shift or x.ndim < 4:
        return x
    padded = F.pad(x, [max_shift] * 4, value=1)  # a visible border, or a shifted board could equal another state
    crops = padded.unfold(2, x.shape[2], 1).unfold(3, x.shape[3], 1)  # (B, C, row, column, H, W)
    row, column = torch.randint(2 * max_shift + 1, (2, len(x)), device=x.device)
    return crops[torch.arange(len(x), device=x.device), :, row, column]


# ---- Policy and update ----


def select_actions(
    scores: ndarray, last: TimeStep, epsilon: float, repeat_probability: float, rng: Generator
) -> tuple[ndarray, ndarray]:
    """Return epsilon-greedy legal actions, and which are exploratory. Those may repeat (arXiv:2006.01782)."""
    greedy = np.where(last.action_mask, scores, -np.inf).argmax(1)
    uniform = (rng.random(scores.shape) + last.action_mask).argmax(1)
    action = np.where(rng.random(len(scores)) < epsilon, uniform, greedy)
    is_repeated = last.is_exploratory & (rng.random(len(scores)) < repeat_probability)
    is_repeated &= last.action_mask[range(len(scores)), last.action]
    return np.where(is_repeated, last.action, action), is_repeated | (action != greedy) | (epsilon == 1)


def project_distribution(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Split each atom's probability between its two neighbors in `support`: (B, N), (B, N), (M,) to (B, M)."""
    atoms = atoms.clamp(support[0], support[-1])
    lower_index = torch.searchsorted(support[1:-1], atoms)
    upper_probs = (atoms - support[lower_index]) / support.diff()[lower_index] * probs
    projected = probs.new_zeros(len(probs), len(support))
    return projected.scatter_add_(1, lower_index, probs - upper_probs).scatter_add_(1, lower_index + 1, upper_probs)


def update(
    args: Args, model: Model, target: Model, optimizer: optim.Optimizer, batch: Batch, weight: Tensor
) -> tuple[Metrics, Tensor]:
    """Take one gradient step on a batch from replay. Also return the errors, which set the new priorities."""
    rows = torch.arange(len(weight), device=weight.device)
    with torch.no_grad():
        next_logits = target.compute_logits(batch.next_observation)
        next_q = model(batch.next_observation) if args.double else model.compute_mean(next_logits)  # (B, A)
        next_logits = next_logits[rows, next_q.where(batch.next_action_mask, -torch.inf).argmax(1)]  # at a*
    logits = model.compute_logits(batch.observation, args.shift)[rows, batch.action]
    if args.distributional:
        atoms = batch.reward[:, None] + batch.discount[:, None] * model.support  # R + d z  (B, N)
        projected = project_distribution(atoms, next_logits.softmax(-1), model.support)  # m  (B, N)
        losses = error = F.kl_div(logits.log_softmax(-1), projected, reduction="none").sum(-1)  # (B,)
    else:
        error = (batch.reward + batch.discount * next_logits - logits) / model.normalizer.reward_scale  # (B,)
        losses = error.square() if args.loss == "mse" else F.huber_loss(error, 0 * error, "none")
    loss = (weight * losses).mean()

    model.zero_grad()
    loss.backward()
    if args.max_grad_norm:
        nn.utils.clip_grad_norm_(model.parameters(), args.max_grad_norm)
    optimizer.step()
    q = model.compute_mean(logits.detach())
    return {"losses/td_loss": loss.detach(), "losses/q_values": q.mean()}, error.detach()


@torch.no_grad()
def widen_support(model: Model, batch: Batch) -> None:
    """Move both bounds 25% past the rewards and 90% of the returns in `batch`. Q's outliers grow with the bounds."""
    support, value = model.support, model(batch.next_observation).where(batch.next_action_mask, -torch.inf).amax(1)
    value = support[abs(value[:, None] - support).argmin(1)]  # the nearest atom, since a mean never reaches a bound
    bound = max(abs(batch.reward).max(), abs(batch.reward + batch.discount * value).quantile(0.9))
    if bound > abs(support).max():
        unit = 12 * model.normalizer.reward_scale  # atom spacing is even below this, and logarithmic above
        asinh_bound = (1.25 * bound / unit).asinh()
        support.copy_(unit * torch.linspace(-asinh_bound, asinh_bound, len(support)).sinh())


def make_optimizer(args: Args, model: Model) -> optim.Optimizer:
    """The noise scales get their own learning rate, since they drift upward at a high one. Both rates are tensors."""
    groups: list[Json] = [
        dict(params=[], lr=model.support.new_zeros(()), lr_scale=scale, betas=args.adam_betas, eps=args.adam_eps)
        for scale in (1, args.noisy_lr_scale)
    ]
    for name, weight in model.named_parameters():
        groups["sigma" in name]["params"].append(weight)
    return LaProp(groups, {}) if args.optimizer == "laprop" else optim.Adam(groups, fused=True)


class LaProp(optim.Optimizer):
    """Adam with its two averages in the other order (Ziyin et al. 2020, arXiv:2002.04839)."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            b1, b2 = group["betas"]
            for theta in group["params"]:
                g, state = theta.grad, self.state[theta]
                if "t" not in state:
                    state.update(t=theta.new_zeros(()), m=0 * theta, v=0 * theta)
                t, v = state["t"].add_(1), state["v"].mul_(b2).addcmul_(g, g, value=1 - b2)
                m = state["m"].mul_(b1).addcdiv_(g, (v / (1 - b2**t)).sqrt_().add_(group["eps"]), value=1 - b1)
                theta.sub_(group["lr"] * m / (1 - b1**t))


# ---- Training ----


def train(args: Args, env_fn: EnvFactory = None, callback: Callback = None) -> Json:
    """Train, and return the contents of result.json. `callback(step, scores)` follows each evaluation; True stops."""
    run = Run(args, env_fn, callback)
    with closing(Environments(args, env_fn, args.num_envs)) as envs, run:
        time_step = envs.reset(run.rng)
        replay = PrioritizedReplayBuffer(args, time_step, args.prioritized_replay_alpha * args.prioritized)
        model = Model(args, envs.env).to(run.device)
        target = copy.deepcopy(model)
        target.normalizer = model.normalizer
        optimizer = make_optimizer(args, model)
        learn = make_graphed(partial(update, args, model, target, optimizer), run)
        run.start(envs, model, target=target, optimizer=optimizer, replay=replay)  # checkpointed
        while True:
            # Store the last step, and act.
            replay.add(time_step)
            learning_steps = run.record_step(envs)
            epsilon, lr_factor = get_schedules(args, run)
            q_values = model.predict(replay.get_observation(replay.newest))
            envs.send(*select_actions(q_values, time_step, epsilon, args.persistence * (epsilon > 0.75), run.rng))

            # Learn while Atari's emulators step. Frequencies count each environment's step, after the warm-up.
            for group in optimizer.param_groups:
                group["lr"].fill_(args.learning_rate * lr_factor * group["lr_scale"])
                group["capturable"] = args.cuda_graphs
            beta = anneal(args.prioritized_replay_beta, 1, args.prioritized_replay_beta_fraction, run.progress)
            if learning_steps:
                model.normalizer.calibrate(replay, run.rng)
            for step in learning_steps:
                if args.distributional and args.v_min is None and (step - args.learning_starts) % 200 == 1:
                    indices = replay.sample_indices(args.batch_size, run.rng)
                    widen_support(model, replay.get_batch(indices, 256, args.gamma, run.device))
                if step % args.train_frequency == 0:
                    indices, weight = replay.sample_prioritized(args.batch_size, beta, run.rng)
                    batch = replay.get_batch(indices, args.n_step, args.gamma, run.device)
                    metrics, error = learn(batch, weight.to(run.device))
                    replay.update_priorities(indices, error)
                    run.metrics |= metrics | {"charts/beta": beta}
                    run.update_count += 1
                if step % args.target_network_frequency == 0:
                    for old, new in zip(target.parameters(), model.parameters(), strict=True):
                        old.data.lerp_(new.data, args.tau)  # theta' += tau (theta - theta')

            if run.end_step(epsilon):
                envs.close()  # before the final evaluation, since a simulator may allow only one instance
                return run.finish()
            time_step = envs.receive()


def anneal(start: float, end: float, fraction: float, progress: float) -> float:
    """Interpolate from `start` to `end` over `fraction` of the run. A fraction of 0 keeps `start`."""
    return start + (end - start) * min(progress / fraction, 1) if fraction else start


def get_schedules(args: Args, run: Run) -> tuple[float, float]:
    """Return epsilon and the learning rate's multiplier. Only the latter is stretched when a run is extended."""
    remaining = max(1 - run.progress / (args.exploration_fraction or 1e-9), 0)
    remaining = remaining if args.epsilon_decay == "linear" else (100**remaining - 1) / 99
    epsilon = args.end_e + (args.start_e - args.end_e) * remaining if run.step >= args.learning_starts else 1
    return epsilon, 1 - 0.98 * args.anneal_lr * min(run.step / args.total_timesteps, 1)


# ---- Replay ----


class TimeStep(NamedTuple):
    """One row per environment: a frame, with the action and reward that led to it. Replay stores every field."""

    frame: ndarray
    action_mask: ndarray  # (E, A), True where an action is legal in this frame
    episode_step: ndarray  # 0 for an episode's first frame, which no action led to
    action: ndarray
    is_exploratory: ndarray
    reward: ndarray
    is_terminal: ndarray  # False at a time limit, where the value is bootstrapped


class Batch(NamedTuple):
    observation: Tensor  # s  (B, S, *frame)
    action: Tensor  # a  (B,)
    step_count: Tensor  # k <= n  (B,)
    reward: Tensor  # R, the discounted sum of k rewards  (B,)
    discount: Tensor  # d = gamma^k, or 0 after a terminal state  (B,)
    next_observation: Tensor  # s', k steps after s
    next_action_mask: Tensor  # (B, A)


class ReplayBuffer:
    """A ring buffer of time steps, interleaved by environment: index i + num_envs follows index i.

    Each frame is stored once. Frame stacks and n-step returns are built when a batch is read.
    """

    def __init__(self, args: Args, capacity: int, example: TimeStep):
        self.num_envs, self.stack_size, self.cut_returns = len(example.frame), args.frame_stack, args.cut_returns
        self.capacity = max(capacity // self.num_envs, args.frame_stack + 1) * self.num_envs
        with raise_as_usage_error("--buffer-size needs too much memory"):
            self.data = TimeStep(*(np.zeros((self.capacity, *value[0].shape), value.dtype) for value in example))
        self.has_successor = np.zeros(self.capacity, bool)  # a transition starts at this index
        self.newest, self.size = np.arange(-self.num_envs, 0), 0  # each environment's last index; the filled length

    def advance(self, indices: ndarray, steps: ndarray | int) -> ndarray:
        return (indices + steps * self.num_envs) % self.capacity

    def add(self, time_step: TimeStep) -> None:
        self.has_successor[self.newest] = time_step.episode_step > 0
        self.has_successor[self.advance(self.newest, self.stack_size)] = False  # its stack loses a frame
        self.newest, self.size = self.advance(self.newest, 1), min(self.size + self.num_envs, self.capacity)
        for column, value in zip(self.data, time_step, strict=True):
            column[self.newest] = value

    def sample_indices(self, count: int, rng: Generator) -> ndarray:
        """Draw transitions uniformly, with replacement."""
        indices = np.empty(0, int)
        while len(indices) < count:
            candidates = rng.integers(self.size, size=3 * count)
            indices = np.append(indices, candidates[self.has_successor[candidates]])
        return indices[:count]

    def get_observation(self, indices: ndarray) -> ndarray:
        """Return the (B, S, *frame) stacks that end at `indices`. An episode's first frame pads its early stacks."""
        offsets = np.maximum(np.arange(1 - self.stack_size, 1), -self.data.episode_step[indices, None])
        return self.data.frame.take(self.advance(indices[:, None], offsets), 0)

    def get_batch(self, indices: ndarray, n_step: int, gamma: float, device: torch.device) -> Batch:
        """A return ends after n steps, at the end of an episode or, with --cut-returns, before exploration."""
        data, window = self.data, self.advance(indices, np.arange(n_step + 1)[:, None])  # (n + 1, B)
        is_included = self.has_successor[window[:-1]]
        is_included[1:] &= ~(data.is_terminal[window[1:-1]] | self.cut_returns & data.is_exploratory[window[2:]])
        is_included = np.logical_and.accumulate(is_included)
        k = is_included.sum(0)
        reward = np.float32(gamma ** np.arange(n_step) @ (data.reward[window[1:]] * is_included))
        last = self.advance(indices, k)
        observation, next_observation = self.get_observation(indices), self.get_observation(last)
        discount = np.float32(gamma**k * ~data.is_terminal[last])
        columns = observation, data.action[window[1]], k, reward, discount, next_observation, data.action_mask[last]
        return Batch(*(torch.as_tensor(column, device=device) for column in columns))

    def state_dict(self) -> dict[str, Tensor]:
        """Return views, not copies, of the filled rows and of every other array, a subclass's included."""
        arrays = {name: column[: self.size] for name, column in self.data._asdict().items()}
        arrays |= {name: value for name, value in vars(self).items() if isinstance(value, ndarray)}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.size = len(state["frame"])
        for name, view in self.state_dict().items():
            view.copy_(state.get(name, view).view_as(view))  # fails if --buffer-size or --num-envs has changed


class PrioritizedReplayBuffer(ReplayBuffer):
    """Samples index i with probability p_i^alpha / sum p^alpha, through a two-level sum tree: blocks, then indices."""

    BLOCK_SIZE = 32

    def __init__(self, args: Args, example: TimeStep, alpha: float):
        super().__init__(args, args.buffer_size, example)
        self.alpha, self.eps, self.max_priority = alpha, args.prioritized_replay_eps, np.ones(1)
        self.priority = np.zeros((self.capacity // self.BLOCK_SIZE + 1, self.BLOCK_SIZE))  # p^alpha
        self.block_sum = self.priority.sum(1)

    def add(self, time_step: TimeStep) -> None:
        """New transitions get the maximum priority, and overwritten ones 0."""
        super().add(time_step)
        changed = self.advance(self.newest[:, None], np.arange(-1, self.stack_size)).ravel()
        self.set_priorities(changed, self.max_priority * self.has_successor[changed])

    def set_priorities(self, indices: ndarray, priority: ndarray) -> None:
        self.priority.put(indices, priority)
        blocks = indices // self.BLOCK_SIZE
        self.block_sum[blocks] = self.priority[blocks].sum(1)

    def update_priorities(self, indices: ndarray, error: Tensor) -> None:
        priority = (np.abs(error.numpy(force=True), dtype=float) + self.eps) ** self.alpha
        require(np.isfinite(priority).all(), "the loss is NaN or infinite")
        self.set_priorities(indices, priority)
        self.max_priority = np.maximum(0.999 * self.max_priority, priority.max())  # decays, so that outliers expire

    def sample_prioritized(self, count: int, beta: float, rng: Generator) -> tuple[ndarray, Tensor]:
        """Draw one index from each of `count` equal strata. Also return the weights, (N P)^-beta over their maximum."""
        block_cdf = self.block_sum.cumsum()
        points = (np.arange(1, count + 1) - rng.random(count)) / count * block_cdf[-1]  # in (0, total]
        blocks = block_cdf.searchsorted(points)
        cdf = self.priority[blocks].cumsum(1)
        offsets = (block_cdf[blocks] - points) % cdf[:, -1]  # the modulo keeps a rounding error inside the block
        indices = blocks * self.BLOCK_SIZE + (cdf > offsets[:, None]).argmax(1)
        priority = self.priority.take(indices)
        return indices, torch.from_numpy(np.float32((priority.min() / priority) ** beta))


# ---- Normalization ----


class Normalizer(nn.Module):
    """Centers and scales observations, and holds the scale of the rewards. Each is fixed as soon as data allows."""

    def __init__(self, args: Args, frame: ndarray):
        super().__init__()
        stack = torch.tensor(np.tile(frame, args.frame_stack))  # frames are concatenated along the last axis
        self.output_shape, self.has_log_tails = stack.movedim(-1, 0).shape, args.calibrate and frame.ndim == 1
        self.center = nn.Buffer(stack * 0.0)  # float64 if the frames are, which keeps a timestamp's precision
        self.scale = nn.Buffer(torch.full(stack.shape, 255.0 if frame.itemsize == 1 else 1.0))
        self.is_unset = nn.Buffer(torch.full(stack.shape, args.calibrate))
        self.is_reward_unset = nn.Buffer(torch.tensor(args.calibrate and not args.clip_rewards))
        self.reward_scale = nn.Buffer(torch.tensor(2**-6 if self.is_reward_unset else 1.0))  # until the first reward

    def forward(self, observation: Tensor) -> Tensor:  # (B, S, *frame) to (B, S * D) or (B, S * C, H, W)
        x = (torch.cat(observation.unbind(1), -1) - self.center).float().div_(self.scale)
        return x.asinh_() if self.has_log_tails else x.movedim(-1, 1)  # asinh is linear near 0, and compresses outliers

    def calibrate(self, replay: ReplayBuffer, rng: Generator) -> None:
        if self.is_unset.all() or (0 in replay.newest % 1000 and self.is_unset.any()):
            x = self.center.new_tensor(replay.data.frame[replay.sample_indices(1024, rng)]).tile(replay.stack_size)
            center = x.median(0).values if x.ndim == 2 else x.mean(0)
            x -= center  # a vector's feature is scaled by its nonzero deviations, so that a one-hot 1 stays 1
            scale = x.abs().where(x != 0, torch.nan).nanquantile(0.9, 0) if x.ndim == 2 else x.std()
            self.center.copy_(center.where(self.is_unset, self.center))
            self.scale.copy_(scale.where(self.is_unset & (scale > 0), self.scale))
            self.is_unset[scale > 0] = False
        if self.is_reward_unset and len(indices := replay.data.reward.nonzero()[0]):
            geometric_mean = np.exp(np.log(abs(replay.data.reward[indices])).mean())  # a large penalty barely moves it
            self.reward_scale.fill_(geometric_mean * (len(indices) / replay.size) ** 0.5)  # sparse rewards, small Q
            self.is_reward_unset.fill_(replay.size - indices[0] < 500)  # until the first reward is 500 steps old


# ---- Environments ----

type EnvFactory = Callable[[], gym.Env] | None
ALE_ENTRY_POINT = "ale_py.env:AtariEnv"
ALE_VECTOR_KEYS = {"game", "frameskip", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
DEFAULT_STEP_LIMIT = 27_000  # steps in an evaluation episode that has no time limit


class Environments:
    """A vector environment with next-step autoreset, episode statistics and Atari's life handling."""

    def __init__(self, args: Args, env_fn: EnvFactory, count: int, render: bool = False):
        spec = get_env_spec(args, env_fn)
        seed_global_generators(args.seed)
        with make_env(args, spec, args.render or args.capture_video) as env:  # a trial instance, kept for its spaces
            if args.capture_video:
                import_module("imageio_ffmpeg")
                require(np.ndim(env.render()) == 3, "--capture-video needs the render mode rgb_array")
        self.args, self.env, self.uses_ale_vector = args, env, is_atari(spec) and not render
        self.description = f"{'image' if env.is_image else 'vector'} {env.frame.shape}"
        self.attributes = env.spec, vars(env.unwrapped)
        self.atari_actions = env.unwrapped.get_action_meanings() if is_atari(spec) else []
        if self.uses_ale_vector:  # ALE's threads skip 4 frames, max-pool the last two, and resize them to grayscale
            spec.kwargs.update(num_envs=count, num_threads=os.process_cpu_count(), stack_num=1, reward_clipping=False)
            self.envs = AtariVectorEnv(**spec.kwargs)
        else:  # a daemon worker could not start a simulator's own process
            vector_class = partial(vector.AsyncVectorEnv, daemon=False) if args.processes else vector.SyncVectorEnv
            self.envs = vector_class([partial(make_env, args, spec, render)] * count)

    def reset(self, rng: Generator) -> TimeStep:
        frame, info = self.envs.reset(seed=int(rng.integers(2**30)))
        self.action = self.episode_step = self.episode_return = self.life_step = self.lives = np.zeros(len(frame), int)
        self.is_exploratory = all_false = np.zeros(len(frame), bool)
        self.is_done = ~all_false  # as if an episode had just ended
        return self.record(frame, self.episode_return, all_false, all_false, info)

    def send(self, action: ndarray, is_exploratory: ndarray) -> None:
        if "FIRE" in self.atari_actions:  # some games wait for FIRE in each life; a sticky action can drop one press
            action = np.where(self.life_step < 2, self.atari_actions.index("FIRE"), action)
        if self.uses_ale_vector:
            self.envs.send(action)
        self.action, self.is_exploratory = action, is_exploratory

    def receive(self) -> TimeStep:
        for number in pending_signals:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        return self.record(*self.envs.recv() if self.uses_ale_vector else self.envs.step(self.action))

    def record(self, frame: ndarray, reward: ndarray, terminated: ndarray, truncated: ndarray, info: Json) -> TimeStep:
        require(np.isfinite(reward).all() and np.isfinite(frame).all(), "an observation or reward is NaN or infinite")
        is_first, self.is_done = self.is_done, terminated | truncated
        self.episode_step = np.where(is_first, 0, self.episode_step + 1)
        self.episode_return = np.where(is_first, 0.0, self.episode_return + reward)
        if self.atari_actions:
            has_lost_life, self.lives = info["lives"] < self.lives, info["lives"]
            self.life_step = np.where(is_first | has_lost_life, 0, self.life_step + 1)
            terminated = terminated | has_lost_life & self.args.life_loss
        frame = resize_images(frame, self.args.frame_size) if self.uses_ale_vector else frame
        action_mask = normalize_mask(info.get("action_mask", np.ones((len(frame), len(self.env.actions)), bool)))
        reward = np.float32(np.sign(reward) if self.args.clip_rewards else reward)
        return TimeStep(frame, action_mask, self.episode_step, self.action, self.is_exploratory, reward, terminated)

    def close(self) -> None:
        with suppress(EOFError, OSError):  # from a dead worker, which would leave the others running
            self.envs.close()
        for process in getattr(self.envs, "processes", []):
            process.kill()


def make_env(args: Args, spec: EnvSpec, render: bool = False) -> EnvAdapter:
    """Build one environment. Add your own gymnasium wrappers here."""
    make = partial(gym.make, spec, **dict(render_mode="rgb_array") if render else {})
    if is_atari(spec):
        env = make(frameskip=1)
        noop_max = 30 if "NOOP" in env.unwrapped.get_action_meanings() else 0
        env = gym.wrappers.AtariPreprocessing(env, noop_max, spec.kwargs["frameskip"])
    else:
        env = make(args.max_episode_steps or None, disable_env_checker=True)
        is_raw_atari = hasattr(env.unwrapped, "ale") and is_image(env.observation_space) and args.observation == "auto"
        require(not is_raw_atari, "Atari preprocessing takes no wrapper or mode; --observation image does without it")
    return EnvAdapter(args, gym.wrappers.HumanRendering(env) if render and args.render else env)


class EnvAdapter(gym.Wrapper):
    """Encodes observations as frames, looks actions up in a table, and reduces `info` to lives and the action mask."""

    def __init__(self, args: Args, env: gym.Env):
        super().__init__(env)
        require(not hasattr(env.unwrapped, "has_adapter"), "env_fn must return a new instance per call")
        env.unwrapped.has_adapter, self.render = True, env.unwrapped.render
        is_normalizing = env.has_wrapper_attr("obs_rms") and env.get_wrapper_attr("update_running_mean")
        require(not is_normalizing, "remove NormalizeObservation: a model cannot save its running statistics")
        self.args, self.space, observation = args, env.observation_space, env.reset(seed=0)[0]
        leaves = [leaf for leaf, _ in get_leaves(self.space, observation)]
        self.is_image = any(map(is_image, leaves)) if args.observation == "auto" else args.observation != "vector"
        is_supported = len(self.space.shape or ()) in (2, 3) if self.is_image else leaves
        require(is_supported, f"{self.space} is not one image or vector: use --frame-stack or a docs/examples wrapper")
        self.dtype = np.result_type(np.float32, *(leaf.dtype for leaf in leaves if isinstance(leaf, spaces.Box)))
        self.frame, self.actions = self.encode(observation), make_action_table(env.action_space, args.action_bins)
        self.observation_space = spaces.Box(0, 255, self.frame.shape, self.frame.dtype)
        self.action_space = spaces.Discrete(len(self.actions))
        self.get_mask = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")

    def reset(self, seed: int | None = None, options: Json | None = None) -> tuple[ndarray, Json]:
        if seed is not None:
            seed_global_generators(seed)  # or all workers would inherit one generator state
        return self.adapt(*self.env.reset(seed=seed, options=options))

    def step(self, action: int) -> tuple[ndarray, float, bool, bool, Json]:
        observation, reward, terminated, truncated, info = self.env.step(self.actions[action].copy())
        frame, info = self.adapt(observation, info)
        return frame, float(reward), terminated, truncated, info

    def adapt(self, observation: Any, info: Json) -> tuple[ndarray, Json]:
        sources = observation | info if isinstance(observation, dict) else info
        mask = self.get_mask() if self.get_mask else sources.get("action_mask")
        info = {"lives": info["lives"]} if "episode_frame_number" in info else {}
        if mask is not None:  # for two binary dimensions, a mask per dimension also has 4 entries
            is_per_action = np.size(mask) == len(self.actions) and self.actions.shape != (4, 2)
            require(is_per_action, "a mask needs an entry per action; use the wrapper docs/examples/flatten_actions.py")
            info["action_mask"] = np.ravel(mask) != 0
        return self.encode(observation), info

    def encode(self, observation: Any) -> ndarray:
        """Return a frame: a (D,) float vector or an (H, W, C) image."""
        space, leaves = self.space, get_leaves(self.space, observation)
        if not self.is_image:
            return np.concatenate([spaces.flatten(*leaf) for leaf in leaves], dtype=self.dtype)
        image = np.atleast_3d(observation).astype(np.uint8 if space.dtype in (np.uint8, bool) else np.float32)
        if space.dtype == bool or (space.dtype == np.uint8 and self.args.observation != "image"):
            image *= 255 // int(space.high.max())  # or resizing would round a board's 1 to 0
        first, middle, last = image.shape
        is_channels_first = len(space.shape) == 3 and first != middle and (middle == last or first < last)
        return resize_images((image if is_channels_first else image.transpose(2, 0, 1))[None], self.args.frame_size)[0]


def get_leaves(space: gym.Space, observation: Any) -> list[tuple[gym.Space, Any]]:
    """List the (space, value) pairs inside nested Dicts and Tuples."""
    if space.shape is not None:
        value = np.reshape(observation, space.shape)
        if space.dtype.kind != "f" and value.dtype.kind == "f" and isinstance(space, spaces.Box):
            raise UsageError(f"{space} would truncate its float observations: declare dtype=float32")
        return [(space, value)]
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = space if isinstance(space, spaces.Dict) else range(len(space))
        return [leaf for key in keys for leaf in get_leaves(space[key], observation[key])]
    gym.logger.warn("the observation's Text, or another entry with no shape, is left out")
    return []


def is_image(space: gym.Space) -> bool:
    """An image has two sides of 8 or more, and two of four properties that a table of measurements lacks."""
    side, high = sorted([0, 0, *space.shape])[-2], np.max(getattr(space, "high", 1))
    return side >= 8 and sum([side > 24, len(space.shape) > 2, space.dtype.kind != "f", high <= 255]) >= 2


def resize_images(images: ndarray, size: int) -> ndarray:
    """Convert (B, C, H, W) to (B, size, size, C). Images with no side over 24 keep their size."""
    if max(images.shape[2:]) > 24:
        images = F.interpolate(torch.from_numpy(images), size, mode="bilinear", antialias=True).numpy()
    return images.transpose(0, 2, 3, 1)


def normalize_mask(mask: ndarray) -> ndarray:
    """Allow every action in each all-False row of a mask, as a terminal state's may be."""
    return mask | ~mask.any(-1, keepdims=True)


def make_action_table(space: gym.Space, bin_count: int) -> ndarray:
    """List every action of an integer space, or a grid that includes the bounds of a float one."""
    if isinstance(space, spaces.Discrete):
        return space.start + np.arange(space.n)
    require(space.shape is not None, f"action space {space} needs the wrapper docs/examples/flatten_actions.py")
    if isinstance(space, spaces.MultiDiscrete):
        space = spaces.Box(space.start, space.start + space.nvec - 1, dtype=space.dtype)
    box = spaces.flatten_space(space)
    counts = np.full(box.shape, float(bin_count)) if box.dtype.kind == "f" else 1.0 + box.high - box.low
    require(box.is_bounded() and counts.prod() <= 4096, f"{space} is unbounded or over 4096 actions: see --action-bins")
    grid = itertools.product(*map(np.linspace, box.low, box.high, counts.astype(int), strict=True))
    return np.array(list(grid), space.dtype).reshape(-1, *space.shape)


def get_env_spec(args: Args, env_fn: EnvFactory = None) -> EnvSpec:
    """Resolve --env-id, importing its module or plugin if needed, and add --env-kwargs."""
    if env_fn:
        return EnvSpec("env_fn", lambda **_: env_fn())
    module_name, _, name = args.env_id.rpartition(":")
    sys.path.extend({os.getcwd()} - {*sys.path})
    is_class = module_name and hasattr(import_module(module_name), name)
    if not is_class and name not in gym.registry:
        for plugin in metadata.entry_points(group="gymnasium.envs", name=name.split("/")[0]):
            plugin.load()()
    with raise_as_usage_error("unknown --env-id; if a module registers it, use module:Name-v0", gym.error.Error):
        spec = EnvSpec(name, args.env_id) if is_class else copy.deepcopy(_find_spec(name))
    if spec.entry_point == ALE_ENTRY_POINT:
        spec.kwargs.update(frameskip=4, max_num_frames_per_episode=4 * (args.max_episode_steps or DEFAULT_STEP_LIMIT))
    spec.kwargs |= parse_kwargs(args.env_kwargs)
    return spec


def is_atari(spec: EnvSpec) -> bool:
    return spec.entry_point == ALE_ENTRY_POINT and spec.kwargs.keys() <= ALE_VECTOR_KEYS


# ---- Evaluation ----


def evaluate(args: Args, model: Model, env_fn: EnvFactory, step: int, video_prefix: Path) -> Json:
    """Play --eval-episodes. Each environment scores one episode per round, which avoids a bias toward short ones."""
    rng = np.random.default_rng([args.seed, step, 1])  # each `step` has its own episodes
    is_rendered, model = args.render or args.capture_video, copy.deepcopy(model).eval()
    count, returns, capped_count = 1 if is_rendered else min(args.num_envs, args.eval_episodes), [], 0
    with closing(Environments(args, env_fn, count, is_rendered)) as envs:
        step_limit = envs.env.spec.max_episode_steps or DEFAULT_STEP_LIMIT
        for index in range(0, args.eval_episodes, count):
            time_step, score = envs.reset(rng), np.zeros(count)
            history = ReplayBuffer(args, 0, time_step)
            is_running = np.arange(index, index + count) < args.eval_episodes
            if args.capture_video:
                video_prefix.parent.mkdir(exist_ok=True)
                video_path = f"{video_prefix}-episode-{index}.mp4"
                video = import_module("imageio.v2").get_writer(video_path, fps=30, macro_block_size=2)
            while is_running.any() and envs.episode_step.max() < step_limit:
                if args.capture_video:
                    video.append_data(*envs.envs.render())
                history.add(time_step)
                scores = model.predict(history.get_observation(history.newest))
                envs.send(*select_actions(scores, time_step, args.eval_epsilon, 0, rng))
                time_step = envs.receive()
                score[is_running] = envs.episode_return[is_running]
                is_running &= ~envs.is_done
            if args.capture_video:
                video.close()
                tqdm.write(f"saved {video_path}")
            returns += score[: args.eval_episodes - index].tolist()
            capped_count += int(is_running.sum())
    stderr = np.std(returns, ddof=1) / len(returns) ** 0.5 if len(returns) > 1 else None
    return dict(eval_return=float(np.mean(returns)), eval_stderr=stderr, eval_returns=returns, eval_capped=capped_count)


class Agent(NamedTuple):
    """A trained model that takes batches of raw observations, or of frame stacks with the oldest frame first."""

    args: Args
    model: Model
    env: EnvAdapter

    def encode(self, obs: Any) -> ndarray:  # (B, S, *frame)
        with raise_as_usage_error("expected a batch of observations, such as [obs]"):
            stacks = obs if self.args.frame_stack > 1 else zip(obs)
            frames = [[self.env.encode(item) for item in stack] for stack in stacks]
            return np.reshape(frames, (len(obs), self.args.frame_stack, *self.env.frame.shape))

    def q_values(self, obs: Any) -> ndarray:  # (B, A)
        return self.model.predict(self.encode(obs))

    def act(self, obs: Any, mask: Any = None) -> ndarray:
        """Return the greedy environment actions among those that `mask`, (B, A), or the observation's allows."""
        scores = self.model.predict(self.encode(obs))
        if mask is None:
            newest = [stack[-1] for stack in obs] if self.args.frame_stack > 1 else obs
            mask = [isinstance(item, dict) and item.get("action_mask") for item in newest]
        mask = normalize_mask(np.array(mask, bool).reshape(len(obs), -1))  # a missing mask is an all-False row
        return self.env.actions[np.where(mask, scores, -np.inf).argmax(1)]


def load_agent(path: str | Path, env_fn: EnvFactory = None, **flags: Any) -> Agent:
    """Load a model file. The environment is built once for its spaces; `flags` override the saved arguments."""
    args, path = Args(**flags | dict(evaluate=path)), Path(path).resolve()
    with make_env(args, get_env_spec(args, env_fn)) as env:
        model = Model(args, env).to(get_device(args.device))
    load_state(path, model=model)
    return Agent(args, model.eval().requires_grad_(False), env)


# ---- Logging and checkpoints ----

FORMAT = 3
COUNTERS = "step", "update_count", "episode_count", "seconds", "horizon", "id"
RUN_FILES = "args.json", "episodes.csv", "checkpoint.pt", "model.pt", "best.pt", "result.json", "videos"
CSV_HEADER = "step,seconds,return,length"
type Json = dict[str, Any]
type Metrics = dict[str, Tensor | float]
type Callback = Callable[[int, Json], object] | None
type Stateful = nn.Module | optim.Optimizer | ReplayBuffer
pending_signals: list[int] = []


class Run(ExitStack):
    """The run directory: counters, logs, periodic evaluation and checkpoints."""

    def __init__(self, args: Args, env_fn: EnvFactory, on_evaluation: Callback):
        super().__init__()
        self.args, self.env_fn, self.on_evaluation, self.device = args, env_fn, on_evaluation, get_device(args.device)
        self.step = self.update_count = self.episode_count = 0
        self.seconds, self.horizon, self.id = 0.0, args.total_timesteps, os.urandom(4).hex()
        env_id = "env_fn" if env_fn else args.env_id
        name = f"{env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}-{self.id}"
        directory = args.resume or args.run_dir or Path("runs", re.sub(r"[^\w.-]", "_", name))
        self.flags = TypeAdapter(Args).dump_python(args, mode="json") | dict(env_id=env_id, run_dir=str(directory))
        self.directory = directory.resolve()  # an environment may change the working directory
        if args.resume:
            vars(self).update(read_file(directory / "checkpoint.pt")["counters"])
        self.rng = np.random.default_rng([args.seed, self.step])  # a resumed run continues with a new random stream
        self.metrics: Metrics = {}  # scalars that are logged every 1,000 steps
        self.recent_returns, self.is_stopped = deque[float](maxlen=10), False

    def start(self, envs: Environments, model: Model, **parts: Stateful) -> None:
        """Lock the directory, restore `parts` or write their first checkpoint, and open the logs."""
        args, directory, self.model, self.parts = self.args, self.directory, model, parts
        paths = dict(script=__file__, environment=getattr(sys.modules.get(args.env_id.split(":")[0]), "__file__", ""))
        code = {name: zlib.crc32(Path(path).read_bytes()) for name, path in paths.items() if path}
        if self.env_fn:  # it has no id, so a report tells its environments apart by their attributes
            code["env_fn"] = zlib.crc32(re.sub(r"0x\w+", "", str(envs.attributes)).encode())
        self.header = dict(format=FORMAT, algorithm=ALGORITHM, args=self.flags, code=code)
        with suppress(OSError), raise_as_usage_error(f"{directory} is in use", filelock.Timeout):  # NFS may lack locks
            self.enter_context(filelock.FileLock(directory / ".lock", timeout=0, fallback_to_soft=False))
        if args.resume:
            load_state(directory / "checkpoint.pt", model=model, **parts)
        else:
            has_run = any((directory / name).exists() for name in RUN_FILES)
            require(not has_run, f"{directory} already holds a run: use --resume, or another --run-dir")
            if args.load_model:
                load_state(args.load_model, model=model)
                parts["target"].load_state_dict(model.state_dict())
            self.save_checkpoint()  # the first file, so that after any failure the run can either resume or restart

        # Both logs drop what was written after the checkpoint.
        path = directory / "episodes.csv"
        rows = path.read_text("utf-8-sig").split() if path.exists() else [CSV_HEADER]
        require(rows[:1] == [CSV_HEADER], f"the first line of {path} must be {CSV_HEADER}")
        write_file(path, "\n".join(rows[: self.episode_count + 1]) + "\n")
        write_file(directory / "args.json", json.dumps(self.flags, indent=2))
        self.episode_log = self.enter_context(path.open("a", buffering=1))
        if args.track:
            init = partial(import_module("wandb").init, args.wandb_entity, args.wandb_project_name, directory)
            self.enter_context(init(self.id, directory.name, config=self.flags, resume="allow", sync_tensorboard=True))
        self.writer = self.enter_context(SummaryWriter(directory, purge_step=self.step + 1, max_queue=0)).file_writer

        self.callback(torch.set_num_threads, thread_count := torch.get_num_threads())
        torch.set_num_threads(args.threads or thread_count)
        torch.set_flush_denormal(True)  # Adam's moments for dead units decay into denormals, which are slow on a CPU
        print(f"training on {self.device}: {envs.description}, in {directory}")
        self.progress_bar = self.enter_context(tqdm(initial=self.step, total=args.total_timesteps))
        self.start_time, self.checkpoint_seconds = time.monotonic() - self.seconds, self.seconds
        self.push(self.save_after_error)
        self.callback(pending_signals.clear)
        with suppress(ValueError):  # only the main thread can set handlers
            for number in signal.Signals:  # Windows has no SIGHUP, and nohup has set it to be ignored
                if number.name in ("SIGINT", "SIGTERM") or (number.name == "SIGHUP" and not signal.getsignal(number)):
                    self.callback(signal.signal, number, signal.signal(number, defer_signal))

    def save_after_error(self, _: object, error: object, __: object) -> None:
        """Keep every step after a signal or a simulator's exception. After a NaN, keep the last checkpoint."""
        require(not isinstance(error, UsageError), f"stopped at step {self.step}: {error}")
        if error:
            self.save_checkpoint()

    def record_step(self, envs: Environments) -> range:
        """Count one vector step and log its finished episodes. Return its step numbers that follow the warm-up."""
        first_step = max(self.step, self.args.learning_starts) + 1
        self.step_increment = int(np.count_nonzero(envs.episode_step))  # an autoreset is not a step
        self.step += self.step_increment
        self.progress, self.seconds = self.step / self.horizon, time.monotonic() - self.start_time
        for score, length in zip(envs.episode_return[envs.is_done], envs.episode_step[envs.is_done], strict=True):
            self.episode_count += 1
            self.recent_returns.append(score)
            self.episode_log.write(f"{self.step},{self.seconds:.2f},{score},{length}\n")
            self.log_metrics({"charts/episodic_return": score, "charts/episodic_length": length})
        return range(first_step, min(self.step, self.args.total_timesteps) + 1)

    def end_step(self, epsilon: float) -> bool:
        """Log, evaluate and save if due, and return whether the run is complete."""
        args, returns = self.args, self.recent_returns
        is_complete = self.step >= args.total_timesteps or 0 < args.total_episodes <= self.episode_count
        if self.step % 1000 < self.step_increment or is_complete:
            loss = float(self.metrics.get("losses/td_loss", 0))
            require(np.isfinite(loss), "the loss is NaN or infinite")
            self.log_metrics(self.metrics | {"charts/epsilon": epsilon, "charts/SPS": self.step / self.seconds})
            self.progress_bar.n = self.step
            self.progress_bar.set_postfix_str(f"return={np.mean(returns or np.nan):.4g} {epsilon=:.3f} {loss=:.3g}")
        if args.target_return is not None and len(returns) == 10 and sum(returns) / 10 >= args.target_return:
            returns.clear()  # earlier weights played these episodes, so an evaluation must confirm them
            is_complete |= not args.eval_episodes or self.run_evaluation()["eval_return"] >= args.target_return
        elif args.eval_frequency and self.step % args.eval_frequency < self.step_increment and not is_complete:
            self.run_evaluation()
        if self.seconds > self.checkpoint_seconds + args.checkpoint_interval:
            self.save_checkpoint()
        return is_complete or self.is_stopped

    def log_metrics(self, metrics: Metrics) -> None:
        values = [dict(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self.writer.add_summary(dict(value=values), self.step)  # one record, as each costs a file operation

    def run_evaluation(self) -> Json:
        if not self.args.eval_episodes:
            return dict(eval_return=None, eval_stderr=None, eval_returns=[], eval_capped=0)
        with ExitStack() as cleanup, torch.random.fork_rng([]):  # evaluation reseeds the global generators
            cleanup.callback(random.setstate, random.getstate())
            cleanup.callback(np.random.set_state, np.random.get_state())
            video_prefix = self.directory / f"videos/step-{self.step}"
            scores = evaluate(self.args, self.model, self.env_fn, self.step, video_prefix)
        score, best_path = scores["eval_return"], self.directory / "best.pt"
        self.log_metrics({"eval/episodic_return": score})
        tqdm.write(f"step {self.step}: evaluation return {score:.4g}, {scores['eval_capped']} episodes capped")
        if not best_path.exists() or score >= read_file(best_path)["eval_return"]:
            self.save_model("best.pt", eval_return=score)
        if self.args.keep_models:
            self.save_model(f"model-{self.step}.pt")
        self.is_stopped = bool(self.on_evaluation and self.on_evaluation(self.step, scores))
        return scores

    def save_model(self, file_name: str, **extra: object) -> None:
        weights = self.model.state_dict()
        require(all(weight.isfinite().all() for weight in weights.values()), "the weights are NaN or infinite")
        write_file(self.directory / file_name, dict(self.header, step=self.step, model=weights, **extra))

    def save_checkpoint(self) -> None:
        states = {name: part.state_dict() for name, part in self.parts.items()}
        self.save_model("checkpoint.pt", **states, counters={name: getattr(self, name) for name in COUNTERS})
        self.save_model("model.pt")
        self.checkpoint_seconds = self.seconds

    def finish(self) -> Json:
        """Save and evaluate the final model, and write result.json."""
        self.save_checkpoint()
        result = self.run_evaluation() | self.header
        result |= dict(steps=self.step, updates=self.update_count, episodes=self.episode_count, seconds=self.seconds)
        result["versions"] = {name: metadata.version(name) for name in ("torch", "gymnasium", "ale-py")}
        result["hardware"] = dict(cpu=torch.cpu.get_capabilities().get("cpu_name"), device=str(self.device))
        hparams = {name: str(value) if isinstance(value, list) else value for name, value in self.flags.items()}
        for part in summary.hparams(hparams, {"eval/episodic_return": None}):
            self.writer.add_summary(part)
        write_file(self.directory / "result.json", json.dumps(result, indent=2))
        return result


def defer_signal(number: int, _: object) -> None:
    """Leave the signal for Environments.receive, so that no update is cut short. A second Ctrl-C does not wait."""
    pending_signals.append(number)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def write_file(path: Path, content: str | Json) -> None:
    """Replace a text file or a torch file atomically."""
    with raise_as_usage_error(f"cannot write {path}"), open(f"{path}.part", "wb") as file:
        file.write(content.encode()) if isinstance(content, str) else torch.save(content, file)
        file.flush()
        os.fsync(file)
    os.replace(file.name, path)


def read_file(path: Path) -> Json:
    """Memory-map a model or checkpoint, without running any code in it."""
    with raise_as_usage_error(f"cannot read {path}"):
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        require(saved["algorithm"] == ALGORITHM, f"it was saved by {saved['algorithm']}, not {ALGORITHM}")
        require(saved["format"] == FORMAT, f"its format is not {FORMAT}: run onefile-migrate {shlex.quote(str(path))}")
    return saved


def load_state(path: Path, **parts: Stateful) -> None:
    saved = read_file(path)
    require(not ZipFile(path).testzip(), f"CRC check failed for {path}")
    with raise_as_usage_error(f"{path} does not fit these flags and this environment"):
        for name, part in parts.items():
            if isinstance(part, optim.Optimizer):  # its options come from the flags, and it keeps these tensors
                saved[name] = part.state_dict() | dict(state=copy.deepcopy(saved[name]["state"]))
            part.load_state_dict(saved[name])


# ---- Devices, seeds, errors and the command line ----


def get_device(name: str) -> torch.device:
    with raise_as_usage_error(f"--device {name} is not available"):
        return torch.zeros(1, device=name.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")).device


def make_graphed[T](function: Callable[..., T], run: Run) -> Callable[..., T]:
    """On a GPU, capture the kernels of `function`'s third call as a CUDA graph, which later calls replay.

    Its Python code then no longer runs, so a value that changes must be a tensor: an argument, or modified in place.
    """
    call_count, captured = itertools.count(1), dict[str, Any]()

    def call(*arguments: object) -> T:
        if not run.args.cuda_graphs or run.device.type != "cuda" or next(call_count) < 3:  # Adam's state comes first
            return function(*arguments)
        if not captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream(run.device)):
                captured.update(graph=graph, inputs=tree_leaves(arguments), output=function(*arguments))
        torch._foreach_copy_(captured["inputs"], tree_leaves(arguments))
        captured["graph"].replay()
        return captured["output"]

    return call


def seed_global_generators(seed: int) -> None:
    for set_seed in random.seed, np.random.seed, torch.manual_seed:
        set_seed(seed)


class UsageError(Exception):
    """Invalid input, which the command line reports without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


@contextmanager
def raise_as_usage_error(message: str, error_type: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        raise UsageError(f"{message}: {error}") from error


def parse_kwargs(text: str) -> Json:
    with raise_as_usage_error("--env-kwargs must be a JSON object or a Python dict"):
        with suppress(json.JSONDecodeError):
            return {**json.loads(text)}
        return {**ast.literal_eval(text)}


def get_defaults(given: Args, flags: Json) -> Json:
    """Return the values for flags that were not given: those of a saved file, or else of the preset."""
    path = given.resume / "checkpoint.pt" if given.resume else given.evaluate or given.load_model
    if not path:
        return get_preset(given)
    saved = read_file(path)["args"]
    require(given.preset in ("fast", saved["preset"]), "--preset cannot replace the arguments of a saved file")
    # A file must not choose code to run, so a module or a string argument must be repeated as a flag.
    has_module = ":" in saved["env_id"] and "env_id" not in flags and saved["env_id"] != Args.env_id
    has_text = "'" in repr([*parse_kwargs(saved["env_kwargs"]).values()]) and "env_kwargs" not in flags
    env_flags = shlex.join(["--env-id", saved["env_id"], "--env-kwargs", saved["env_kwargs"]])
    require(not has_module and not has_text, f"if you trust {path}, add {env_flags}")
    per_run = [] if given.resume else ["run_dir", "resume", "load_model", "render", "capture_video", "device", "track"]
    return {name: saved[name] for name in saved.keys() - per_run}


def main() -> None:
    try:
        # The first pass finds the environment, preset or saved file that supplies the second pass's defaults.
        given = tyro.cli(Args, args=[word for word in sys.argv[1:] if word not in ("-h", "--help")])
        args = tyro.cli(Args, default=Args(**TypeAdapter(Args).dump_python(given, exclude_defaults=True)))
        if path := args.evaluate:  # no run evaluates at step 0, so these are not the episodes that selected best.pt
            agent = load_agent(path, None, **vars(args) | dict(eval_episodes=args.eval_episodes or 20))
            print(json.dumps(evaluate(agent.args, agent.model, None, 0, path.parent / "videos" / path.stem)))
        else:
            train(args)
    except (UsageError, ModuleNotFoundError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
