"""A crowd that leaves a room one by one: --env-id docs.examples.evacuation:Evacuation."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Evacuation(ParallelEnv):
    """A room with a wall across it and one exit. A cell holds one agent, and an agent earns 1 as it leaves."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    EXIT, WALL = (0, 3), frozenset((3, column) for column in range(1, 6))
    MOVES = (0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)

    def __init__(self, agents: int = 12, steps: int = 40, size: int = 8, render_mode: str | None = None):
        self.possible_agents, self.steps, self.size = [f"person_{i}" for i in range(agents)], steps, size
        self.floor = [cell for cell in np.ndindex(self.size, self.size) if cell not in self.WALL]
        self.rng = np.random.default_rng()

    def observation_space(self, agent: str) -> gym.Space:
        """The agent's row and column, and which of its four neighboring cells are free."""
        return spaces.Box(0, self.size, (6,))

    def action_space(self, agent: str) -> gym.Space:
        return spaces.Discrete(5)

    def get_neighbor(self, agent: str, action: int) -> tuple[int, int]:
        (row, column), (down, right) = self.cells[agent], self.MOVES[action]
        return row + down, column + right

    def observe(self, agent: str) -> np.ndarray:
        return np.array(
            [*self.cells[agent], *(self.get_neighbor(agent, a) in self.free for a in (1, 2, 3, 4))], np.float32
        )

    def reset(self, seed: int | None = None, options: object = None) -> tuple[dict[str, Any], ...]:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        starts = self.rng.permutation([cell for cell in self.floor if cell != self.EXIT]).tolist()
        self.cells = dict(zip(self.agents, map(tuple, starts), strict=False))
        self.free = set(self.floor) - set(self.cells.values())
        return {agent: self.observe(agent) for agent in self.agents}, {}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        self.t += 1
        for agent in self.agents:
            if (cell := self.get_neighbor(agent, actions[agent])) in self.free:
                self.free = self.free - {cell} | {self.cells[agent]}
                self.cells[agent] = cell
        self.free.add(self.EXIT)
        out = {agent: self.cells[agent] == self.EXIT for agent in self.agents}
        late = {agent: self.t == self.steps and not out[agent] for agent in out}
        self.agents = [agent for agent in out if not (out[agent] or late[agent])]
        return {agent: self.observe(agent) for agent in out}, {a: float(out[a]) for a in out}, out, late, {}

    def render(self) -> np.ndarray:
        image = np.full((self.size, self.size, 3), 240, np.uint8)
        for cells, color in (
            (self.WALL, 60),
            ([self.EXIT], (0, 160, 80)),
            (map(self.cells.get, self.agents), (0, 90, 200)),
        ):
            for cell in cells:
                image[cell] = color
        return image.repeat(40, 0).repeat(40, 1)
