"""Taxi with its action mask hidden: --env-id docs.examples.taxi:unmasked."""

from typing import Any

import gymnasium as gym


class HideInfo(gym.Wrapper):
    def reset(self, **kwargs: Any) -> tuple[int, dict[str, Any]]:
        return self.env.reset(**kwargs)[0], {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {}


def unmasked(**kwargs: Any) -> gym.Env:
    return HideInfo(gym.make("Taxi-v4", **kwargs))
