"""The suites of benchmark.sh, as data."""

import csv
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

type Flags = dict[str, Any]  # True is --name, False is --no-name, and a tuple is several values
type Variants = dict[str, tuple[str, Flags]]  # a script and its flags, by label


class Grid(NamedTuple):
    """Every variant on every environment, with `seed_count` consecutive seeds."""

    variants: Variants
    env_ids: list[str]
    seed_count: int
    flags: Flags
    first_seed: int = 1


with Path(__file__).with_name("atari_published.csv").open() as file:
    ATARI_26 = {f"{row.pop('game')}NoFrameskip-v4": row for row in csv.DictReader(file)}
PONG, BREAKOUT, CARTPOLE, LANDER = "PongNoFrameskip-v4", "BreakoutNoFrameskip-v4", "CartPole-v1", "LunarLander-v3"
GAMES = [f"{game}NoFrameskip-v4" for game in ("Breakout", "Boxing", "Freeway", "Seaquest", "Qbert", "MsPacman")]
MINATAR = [f"MinAtar/{game}-v1" for game in ("Asterix", "Seaquest", "SpaceInvaders")]

# fmt: off
MAIN: Variants = {name: (name, {}) for name in "dqn dqn_per rainbow_c51 expected_sarsa_softmax actor_critic".split()}
RAINBOW, SARSA = ({name: MAIN[name]} for name in ("rainbow_c51", "expected_sarsa_softmax"))
FINAL: Flags = dict(eval_episodes=100, eval_frequency=0)
SHORT: Flags = dict(total_timesteps=24_000)
CLASSIC = [
    Grid(MAIN, [CARTPOLE, "Acrobot-v1", LANDER, "MountainCar-v0"], 3, FINAL, first_seed=21),
    Grid(MAIN, ["Taxi-v4", "docs.examples.taxi:unmasked"], 3, FINAL | dict(eval_episodes=200), first_seed=21),
    Grid(MAIN, ["CliffWalking-v1"], 3, FINAL | dict(max_episode_steps=200), first_seed=21),
    Grid(MAIN, ["FrozenLake-v1"], 3, FINAL | dict(eval_episodes=1000), first_seed=21),
]
ATARI = [Grid(MAIN, [PONG], 3, {}), Grid(RAINBOW, GAMES, 1, dict(total_timesteps=200_000))]

OFF: Flags = dict(n_step=1, cut_returns=False, persistence=0, calibrate=False, layer_norm=False, anneal_lr=False)
TRICKS: Variants = {"dqn": MAIN["dqn"]} | {f"without-{name}": ("dqn", {name: value}) for name, value in OFF.items()}

TEXTBOOK: Flags = dict(preset="paper", gamma=0.99, train_frequency=1, target_network_frequency=1)
PRIORITIES: Flags = dict(prioritized_replay_alpha=0.7, prioritized_replay_beta=0.4, prioritized_replay_beta_fraction=0,
                         prioritized_replay_eps=0.01)
REPLAYS: Variants = dict(uniform=("dqn", {}), prioritized=("dqn_per", PRIORITIES))
HUBER: Variants = {f"{label}-huber": (script, own | dict(loss="huber")) for label, (script, own) in REPLAYS.items()}
REPLAY = TEXTBOOK | dict(hidden_sizes=(32, 32), eval_frequency=5000, eval_episodes=10, start_e=0.5,
                         exploration_fraction=0.1)
REPLAY_CARTPOLE = REPLAY | dict(total_timesteps=50_000, learning_rate=1e-4, tau=0.01, batch_size=64, end_e=0.05)
REPLAY_LANDER = REPLAY | dict(total_timesteps=500_000, learning_rate=1e-3, tau=0.001, batch_size=128, end_e=0)
REPLAY_GRIDS = [Grid(REPLAYS, ["CartPole-v0"], 10, REPLAY_CARTPOLE), Grid(REPLAYS | HUBER, [LANDER], 3, REPLAY_LANDER)]
SMALL_BATCHES = TEXTBOOK | FINAL | dict(
    hidden_sizes=256, temperature=0.001, num_envs=1, gradient_steps=4, batch_size=8, learning_rate=1e-3,
    buffer_size=50_000, learning_starts=8, orthogonal_init=True, total_timesteps=1_000_000, target_return=200,
)

PARTS = "noisy", "dueling", "distributional", "prioritized"
ABLATIONS: Variants = {
    "-".join(["without", *parts]) if parts else "rainbow": ("rainbow_c51", dict.fromkeys(parts, False))
    for count in range(len(PARTS) + 1)
    for parts in combinations(PARTS, count)
} | {"without-double": ("rainbow_c51", dict(double=False)), "without-n-step": ("rainbow_c51", dict(n_step=1))}
LEAVE_ONE_OUT = {label: variant for label, variant in ABLATIONS.items() if len(variant[1]) <= 1}
OPTIMIZERS: Variants = {name: ("rainbow_c51", dict(optimizer=name)) for name in ("adam", "laprop")}
LAPROP_ATARI: Flags = dict(preset="paper", total_timesteps=12_000_000, n_step=1, dueling=False, start_e=1, end_e=0.005,
                           buffer_size=500_000, target_network_frequency=10_000, exploration_fraction=0.1)

CURIOSITY: Variants = {"dqn": MAIN["dqn"]}
CURIOSITY |= {f"icm-{mode}": ("dqn_icm", dict(curiosity=mode, bonus_fraction=1)) for mode in ("add", "only")}
MAZE: Flags = dict(total_timesteps=48_000, learning_starts=500, gamma=0.95, target_network_frequency=100,
                   batch_size=64, end_e=0.1, exploration_fraction=0.1, persistence=0, train_frequency=8,
                   calibrate=False, output_scale=0.1)
AGENTS = [
    Grid(dict(rivals=("rainbow_multi_agent", {})), ["mpe2.simple_push_v3:parallel_env"], 3, {}),
    Grid(dict(crowd=("rainbow_multi_agent", dict(shared=True))), ["docs.examples.evacuation:Evacuation"], 3, SHORT),
]

SUITES: dict[str, tuple[str, list[Grid]]] = {  # the line in --help, and the grids
    "quick": ("the five main scripts on CartPole; 4 min", [Grid(MAIN, [CARTPOLE], 1, {})]),
    "classic": ("the five on control and grid tasks, with the box2d extra; 2 h", CLASSIC),
    "tricks": ("dqn.py without each addition in turn, with the box2d extra; 1 h",
               [grid._replace(variants=TRICKS, seed_count=1) for grid in CLASSIC]),
    "textbook": ("the five with --preset paper on CartPole; 8 min", [Grid(MAIN, [CARTPOLE], 3, dict(preset="paper"))]),
    "minatar": ("Rainbow on MinAtar; 40 min", [Grid(RAINBOW, MINATAR, 1, FINAL | dict(total_timesteps=1_000_000))]),
    "pong": ("the five on Pong; 4 h", ATARI[:1]),
    "games": ("Rainbow on six more Atari games; 25 min", ATARI[1:]),
    "atari": ("pong and games; 4.5 h", ATARI),
    "atari26": ("Rainbow on the 26 games of Atari 100k; 6 h", [Grid(RAINBOW, [*ATARI_26], 1, {})]),
    "replay": ("uniform against prioritized replay, with the box2d extra; 2 h", REPLAY_GRIDS),
    "sarsa": ("Expected SARSA in small batches, with the box2d extra; 1 h", [Grid(SARSA, [LANDER], 3, SMALL_BATCHES)]),
    "parts": ("Rainbow ablations on CartPole; 8 min", [Grid(ABLATIONS, [CARTPOLE], 3, SHORT)]),
    "parts-minatar": ("Rainbow ablations on MinAtar; 90 min",
                      [Grid(LEAVE_ONE_OUT, ["MinAtar/Breakout-v1"], 3, FINAL | dict(total_timesteps=250_000))]),
    "laprop": ("Adam against LaProp; 2 min", [Grid(OPTIMIZERS, [CARTPOLE], 5, SHORT)]),
    "laprop-atari": ("the same on Breakout; days", [Grid(OPTIMIZERS, [BREAKOUT], 1, LAPROP_ATARI)]),
    "curiosity": ("curiosity off, added and alone; 5 min", [Grid(CURIOSITY, ["docs.examples.maze:Maze"], 5, MAZE)]),
    "agents": ("two multi-agent tasks, with the multi-agent extra; 5 min", AGENTS),
    "speed": ("steps per second against Stable-Baselines3", []),
    "race": ("time to a score against Stable-Baselines3, with the box2d extra; hours", []),
}
# fmt: on
