"""A task with one distant reward: --env-id docs.examples.maze:Maze."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces


class Maze(gym.Env):
    """A winding corridor. The agent sees which cell it is in, and only the far end pays. Episodes last 100 steps."""

    MAP = (
        "S......",
        "######.",
        ".......",
        ".######",
        ".......",
        "######.",
        "G......",
    )
    observation_space, action_space = spaces.Discrete(49), spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.cell, self.t = (0, 0), 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        down, right = [(-1, 0), (1, 0), (0, -1), (0, 1)][action]
        row, column, self.t = self.cell[0] + down, self.cell[1] + right, self.t + 1
        if 0 <= row < 7 and 0 <= column < 7 and self.MAP[row][column] != "#":
            self.cell = row, column
        won = self.MAP[self.cell[0]][self.cell[1]] == "G"
        return 7 * self.cell[0] + self.cell[1], float(won), won, self.t == 100, {}
