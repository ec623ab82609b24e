"""Act at the centers of equal bins, instead of on a grid that includes the bounds. This suits a wide integer range.

--env-id docs.examples.action_centers:make_env --env-kwargs "{'env_id': 'Pendulum-v1', 'bin_count': 5}"
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from docs.examples.env_ids import make_from_id


class ActionCenters(gym.ActionWrapper):
    """Moves each bound inward by half a bin. `bin_count` must equal --action-bins."""

    def __init__(self, env: gym.Env, bin_count: int):
        super().__init__(env)
        space = env.action_space
        if isinstance(space, spaces.MultiDiscrete):
            space = spaces.Box(space.start, space.start + space.nvec - 1, dtype=space.dtype)
        box = spaces.flatten_space(space)
        low, high = (bound.astype(float).reshape(space.shape) for bound in (box.low, box.high))
        half_bin = (high - low) / bin_count / 2
        self.action_space = spaces.Box(low + half_bin, high - half_bin, dtype=np.float64)

    def action(self, action: np.ndarray) -> np.ndarray:
        return np.round(action, 12).astype(self.env.action_space.dtype)


def make_env(env_id: str, bin_count: int, env_kwargs: dict[str, Any] | None = None, **options: str) -> gym.Env:
    env = make_from_id(env_id, (env_kwargs or {}) | options)
    return env if isinstance(env.action_space, spaces.Discrete) else ActionCenters(env, bin_count)
