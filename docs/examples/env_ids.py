"""Build an environment from the values of --env-id and --env-kwargs, so that a wrapper's make_env can take them."""

from importlib import import_module
from typing import Any

import gymnasium as gym


def make_from_id(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env:
    """`env_id` is a gymnasium id, module:Name-v0 or module:callable."""
    module_name, _, name = env_id.rpartition(":")
    factory = module_name and getattr(import_module(module_name), name, None)
    return factory(**env_kwargs) if factory else gym.make(env_id, **env_kwargs)
