"""Turn a Tuple, Dict or MultiDiscrete action space, and its masks per dimension, into one Discrete space.

--env-id docs.examples.flatten_actions:make_env --env-kwargs "{'env_id': 'my_module:MyEnv'}"
"""

import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from docs.examples.env_ids import make_from_id


def list_actions(space: gym.Space) -> list[Any]:
    """List every action. The last dimension varies fastest."""
    if isinstance(space, spaces.Discrete):
        return list(space.start + np.arange(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return [space.start + np.reshape(index, space.shape) for index in np.ndindex(*space.nvec.flat)]
    if isinstance(space, spaces.MultiBinary):
        return [np.reshape(np.int8(bits), space.shape) for bits in np.ndindex(*[2] * spaces.flatdim(space))]
    if isinstance(space, spaces.Tuple):
        return list(itertools.product(*map(list_actions, space)))
    if isinstance(space, spaces.Dict):
        return [dict(zip(space, values, strict=True)) for values in list_actions(spaces.Tuple(space.values()))]
    raise TypeError(f"{space} is not a discrete action space")


def get_sizes(space: gym.Space) -> list[int]:
    """Return the number of choices in each dimension."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        entries = space.values() if isinstance(space, spaces.Dict) else space
        return [size for entry in entries for size in get_sizes(entry)]
    if isinstance(space, spaces.MultiBinary):
        return [2] * spaces.flatdim(space)
    return [space.n] if isinstance(space, spaces.Discrete) else list(space.nvec.flat)


class FlattenActions(gym.ActionWrapper):
    """A mask, from action_masks() or info["action_mask"], has an entry for each choice of each dimension in turn."""

    def __init__(self, env: gym.Env):
        super().__init__(env)
        self.actions, self.sizes = list_actions(env.action_space), get_sizes(env.action_space)
        self.action_space = spaces.Discrete(len(self.actions))

    def action(self, action: int) -> Any:
        return self.actions[action]

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, self.info = super().reset(**kwargs)
        return observation, self.info

    def step(self, action: int) -> tuple[Any, ...]:
        *outcome, self.info = super().step(action)
        return *outcome, self.info

    def action_masks(self) -> np.ndarray:
        """An action is legal if each of its dimensions is."""
        has_method = self.env.has_wrapper_attr("action_masks")
        mask = self.env.get_wrapper_attr("action_masks")() if has_method else self.info.get("action_mask")
        mask = np.ones(sum(self.sizes)) if mask is None else np.hstack(mask)
        if len(mask) != sum(self.sizes):
            raise ValueError(f"the mask has {len(mask)} entries, expected one per choice of {self.sizes}")
        return np.all(list(itertools.product(*np.split(mask, np.cumsum(self.sizes)[:-1]))), 1)


def make_env(env_id: str, env_kwargs: dict[str, Any] | None = None, **options: str) -> gym.Env:
    return FlattenActions(make_from_id(env_id, (env_kwargs or {}) | options))
