"""A Dict that holds an image and a few numbers becomes one image: env_fn=lambda: one_picture(MyEnv(), "image")."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def one_picture(env: gym.Env, key: str) -> gym.Env:
    """Append a channel for each number to the image, which is (H, W, C) bytes. The numbers need bounds."""
    rest = spaces.Dict({name: part for name, part in env.observation_space.items() if name != key})
    bounds = spaces.flatten_space(rest)
    height, width, channels = env.observation_space[key].shape

    def add_channels(obs: dict[str, Any]) -> np.ndarray:
        levels = 255.0 * ((spaces.flatten(rest, obs) - bounds.low) / (bounds.high - bounds.low))
        return np.dstack([obs[key], np.broadcast_to(levels.astype(np.uint8), (height, width, len(levels)))])

    space = spaces.Box(0, 255, (height, width, channels + bounds.shape[0]), np.uint8)
    return gym.wrappers.TransformObservation(env, add_channels, space)
