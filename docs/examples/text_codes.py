"""Train on an observation's Text, which the scripts leave out, as character codes.

--env-id docs.examples.text_codes:make_env --env-kwargs "{'env_id': 'my_module:MyEnv'}"
"""

from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium import spaces

from docs.examples.env_ids import make_from_id


def convert_space(space: gym.Space) -> gym.Space:
    """Replace each space that has no shape, such as Text or OneOf, with its flat Box."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, convert_space(entry)) for key, entry in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(convert_space, space))
    return spaces.flatten_space(space) if space.shape is None else space


def convert_observation(space: gym.Space, observation: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: convert_observation(entry, observation[key]) for key, entry in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(convert_observation, space, observation, strict=True))
    return spaces.flatten(space, observation) if space.shape is None else observation


def encode_text(env: gym.Env) -> gym.Env:
    space = env.observation_space
    return gym.wrappers.TransformObservation(env, partial(convert_observation, space), convert_space(space))


class ParallelTextCodes:
    """The same for a PettingZoo parallel environment."""

    def __init__(self, env: gym.Env):
        self.env = env

    def __getattr__(self, name: str) -> object:
        return getattr(self.env, name)

    def observation_space(self, agent: str) -> gym.Space:
        return convert_space(self.env.observation_space(agent))

    def convert(self, observations: dict[str, Any], *others: object) -> tuple[object, ...]:
        converted = {a: convert_observation(self.env.observation_space(a), value) for a, value in observations.items()}
        return converted, *others

    def reset(self, seed: int | None = None) -> tuple[object, ...]:
        return self.convert(*self.env.reset(seed=seed))

    def step(self, actions: dict[str, int]) -> tuple[object, ...]:
        return self.convert(*self.env.step(actions))


def make_env(env_id: str, env_kwargs: dict[str, Any] | None = None, **options: str) -> gym.Env:
    env = make_from_id(env_id, (env_kwargs or {}) | options)
    return ParallelTextCodes(env) if hasattr(env, "possible_agents") else encode_text(env)
