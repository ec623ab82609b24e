"""A row of states whose Q can be worked out by hand: --env-id docs.examples.chain:Chain."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Chain(gym.Env):
    """State i pays rewards[i], by action if that is a list. The last state repeats (`loop`) or ends the episode."""

    def __init__(self, rewards: Sequence[float | list[float]] = (1,), loop: bool = False, image: bool = False):
        self.rewards, self.loop = rewards, loop
        self.views = chain_views(len(rewards), image)
        self.observation_space = spaces.Box(0, 255, self.views[0].shape, self.views.dtype.type)
        self.action_space = spaces.Discrete(2)

    def observe(self) -> np.ndarray:
        return self.views[self.state].copy()

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return self.observe(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward, last = self.rewards[self.state], self.state == len(self.rewards) - 1
        self.state += not last
        return self.observe(), reward[action] if isinstance(reward, list) else reward, last and not self.loop, False, {}


def chain_views(states: int, image: bool = False) -> np.ndarray:
    """What each of up to 8 states looks like: a one-hot vector, or an image with one white column."""
    one_hot = np.eye(states, 8, dtype=np.float32)
    return np.repeat(255 * one_hot[:, None], 8, axis=1).astype(np.uint8) if image else one_hot
