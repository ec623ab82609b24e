"""Small environments whose correct values are known. Use them as --env-id toy_envs:Name."""

import multiprocessing
import os
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from docs.examples.chain import Chain


class ArrayReusingEnv(Chain):
    """Returns one array, which it overwrites."""

    def observe(self):
        self.array = getattr(self, "array", self.views[0].copy())
        self.array[:] = self.views[self.state]
        return self.array


class BernoulliEnv(Chain):
    """One step, whose reward is 1 with probability 0.1."""

    def step(self, action):
        return self.observe(), float(self.np_random.random() < 0.1), True, False, {}


class NoiseEnv(Chain):
    """One step, whose reward is a standard normal sample."""

    def step(self, action):
        return self.observe(), self.np_random.normal(), True, False, {}


class GlobalRandomEnv(Chain):
    """One step, whose reward comes from NumPy's global generator. reset(seed) can reseed that generator."""

    def __init__(self, reseed=False):
        super().__init__()
        self.reseed = reseed

    def reset(self, seed=None, options=None):
        if self.reseed and seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)

    def step(self, action):
        return self.observe(), np.random.rand(), True, False, {}


class ShortOrLongEnv(Chain):
    """The reward is 1 per step, for 1 or 100 steps with equal probability."""

    def reset(self, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.remaining_steps = self.np_random.choice([1, 100])
        return observation, info

    def step(self, action):
        self.remaining_steps -= 1
        return self.observe(), 1.0, self.remaining_steps == 0, False, {}


class FailingEnv(Chain):
    """Fails at step number `failing_step`."""

    def __init__(self, failure, failing_step=51):
        super().__init__()
        self.failure, self.remaining_steps = failure, failing_step

    def step(self, action):
        observation, reward, *others = super().step(action)
        self.remaining_steps -= 1
        failure = self.failure if self.remaining_steps == 0 else None
        if failure == "exception":
            raise FileNotFoundError("simulator failure")
        if failure == "crash":
            os._exit(1)
        return (
            observation * (np.nan if failure == "observation" else 1),
            np.inf if failure == "reward" else reward,
            *others,
        )


class SlowEnv(Chain):
    def step(self, action):
        time.sleep(0.005)
        return super().step(action)


class ChildProcessEnv(Chain):
    """Starts a process, as a simulator's backend does. The reward is 1 if it runs outside process `parent_id`."""

    def __init__(self, parent_id):
        super().__init__([float(os.getpid() != parent_id)])
        process = multiprocessing.Process(target=os.getpid)
        process.start()
        process.join()


class SingletonEnv(Chain):
    """At most one instance can be open."""

    instances: ClassVar = set()

    def __init__(self):
        super().__init__()
        assert not self.instances
        self.instances.add(self)

    def close(self):
        self.instances.discard(self)


SPACES = {
    "discrete": spaces.Discrete(5, start=2),
    "offset": spaces.Discrete(3, start=-1),
    "multi_discrete": spaces.MultiDiscrete([3, 4]),
    "multi_binary": spaces.MultiBinary([2, 5]),
    "tuple": spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
    "dict": spaces.Dict(a=spaces.Discrete(3), b=spaces.Dict(c=spaces.Box(0, 9, (2, 2), np.int64))),
    "scalar": spaces.Box(-1, 1, (), np.float64),
    "pair": spaces.Box(-1, 1, (2,)),
    "matrix": spaces.Box(-1e4, 1e4, (12, 9), np.float64),
    "bytes": spaces.Box(0, 255, (128,), np.uint8),
    "gray": spaces.Box(0, 255, (30, 50), np.uint8),
    "channels_first": spaces.Box(0, 1, (3, 64, 48), np.float32),
    "channels_last": spaces.Box(0, 255, (100, 150, 3), np.uint8),
    "bool_image": spaces.Box(0, 1, (10, 10, 4), bool),
    "stacked_images": spaces.Box(0, 255, (4, 32, 32, 3), np.uint8),
    "image_in_dict": spaces.Dict(view=spaces.Box(0, 255, (12, 12, 3), np.uint8), side=spaces.Discrete(2)),
    "text_in_dict": spaces.Dict(side=spaces.Box(-1, 1, (2,)), caption=spaces.Text(5)),
    "sequence": spaces.Sequence(spaces.Discrete(2)),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "wide_integer": spaces.Box(-100, 100, (1,), np.int64),
    "many_joints": spaces.Box(-1, 1, (17,)),
}


class Cue(gym.Env):
    """Shows one of two observations from any space. The reward is 1 for the matching extreme of any action space.

    With `delay`, the correct action leads to a third observation, where any action is rewarded.
    """

    def __init__(self, observations="discrete", actions="offset", delay=False):
        self.observation_space, self.action_space, self.delay = SPACES[observations], SPACES[actions], delay
        self.observation_space.seed(1)
        samples = [2, 6, 4] if observations == "discrete" else [self.observation_space.sample() for _ in range(3)]
        *self.cues, self.delay_observation = samples

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.is_delayed = self.np_random.integers(2), False
        return self.cues[self.side], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        is_correct = self.is_delayed or np.all(np.sign(action) == 2 * self.side - 1)
        self.is_delayed = is_correct and self.delay and not self.is_delayed
        return self.delay_observation, float(is_correct and not self.is_delayed), not self.is_delayed, False, {}


class BitEnv(gym.Env):
    """Each of 10 steps rewards naming a bit, which `get_observation(bit, rng)` shows."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, get_observation, reward=1.0):
        self.observation_space, self.get_observation, self.reward = observation_space, get_observation, reward

    def observe(self):
        self.bit = int(self.np_random.integers(2))
        return self.get_observation(self.bit, self.np_random)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.observe(), {}

    def step(self, action):
        reward, self.step_count = self.reward * (action == self.bit), self.step_count + 1
        return self.observe(), reward, self.step_count == 10, False, {}


class MaskedEnv(gym.Env):
    """Action 1 has reward 10 in the first state. The second allows only action 0, which has reward 1, forever."""

    action_space = spaces.Discrete(2)

    def __init__(self, source="info", ends_without_actions=False, hides_state=False):
        self.source, self.ends_without_actions, self.hides_state = source, ends_without_actions, hides_state
        has_dict = source == "observation"
        self.observation_space = spaces.Dict(action_mask=spaces.MultiBinary(2)) if has_dict else spaces.Box(0, 1, (1,))
        if source == "method":
            self.action_masks = lambda: self.mask

    def observe(self, *mask):
        self.mask = np.int8(mask)
        if self.source == "observation":
            return {"action_mask": self.mask}, {}
        return np.float32([mask[1] and not self.hides_state]), {
            "action_mask": self.mask
        } if self.source == "info" else {}

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(1, 1)

    def step(self, action):
        assert self.mask[action]
        reward = 10.0 * action if self.mask[1] else 1.0
        observation, info = self.observe(not self.ends_without_actions, 0)
        return observation, reward, False, self.ends_without_actions, info


class PerDimensionMaskEnv(Chain):
    """Its mask, one per dimension, forbids action[0] == 1. The best action is (0, 1), with reward 1."""

    def __init__(self):
        super().__init__()
        self.action_space = spaces.MultiDiscrete([2, 2])

    def action_masks(self):
        return [True, False, True, True]

    def step(self, action):
        assert action[0] == 0
        return self.observe(), 0.5 + 0.5 * action[1], True, False, {}


class Catch(gym.Env):
    """A 28 x 28 image: move the paddle under the falling ball for 1, or miss for -1. Random play averages -0.7."""

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 100}
    observation_space, action_space = spaces.Box(0, 255, (28, 28), np.uint8), spaces.Discrete(3)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observe(self):
        grid = np.full((7, 7), 60, np.uint8)
        grid[6, self.paddle], grid[self.row, self.ball] = 160, 255
        return grid.repeat(4, 0).repeat(4, 1)

    def render(self):
        return np.dstack([self.observe()] * 3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.paddle, self.ball = 0, 3, self.np_random.integers(7)
        return self.observe(), {}

    def step(self, action):
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 6)
        has_landed = self.row == 6
        return self.observe(), has_landed * (1.0 if self.paddle == self.ball else -1.0), has_landed, False, {}


gym.register("Catch-v0", Catch)
