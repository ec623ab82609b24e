"""Small PettingZoo parallel environments. Use them as --env-id multi_agent_envs:Name."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from docs.examples.env_ids import make_from_id


class StaggeredEnv(ParallelEnv):
    """Agent i observes (i, t) and gets reward i + 1 per step, from step starts[i] until it leaves at step ends[i].

    At the last step every agent, present or not, also gets `final_reward`.
    """

    metadata: ClassVar = {}

    def __init__(self, ends=(1, 2, 3), starts=(0, 0, 0), truncate=False, final_reward=0, names=None):
        self.possible_agents = names or [f"worker.{index}" for index in range(len(ends))]
        self.ends, self.starts, self.truncate, self.final_reward = ends, starts, truncate, final_reward

    def observation_space(self, agent):
        return spaces.MultiDiscrete([4, 4])

    def action_space(self, agent):
        return spaces.Discrete(2, start=-1)

    def advance(self, t):
        self.t, agents = t, list(enumerate(self.possible_agents))
        self.agents = [agent for i, agent in agents if self.starts[i] <= t < self.ends[i]]
        return {agent: np.array([i, min(t, 3)]) for i, agent in agents if self.starts[i] <= t <= self.ends[i]}

    def reset(self, seed=None, options=None):
        return self.advance(0), {}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert set(actions.values()) <= {-1, 0}
        observations = self.advance(self.t + 1)
        done, never = {agent: agent not in self.agents for agent in actions}, dict.fromkeys(actions, False)
        bonus = 0 if self.agents else self.final_reward
        rewards = {agent: (i + 1) * (agent in actions) + bonus for i, agent in enumerate(self.possible_agents)}
        return observations, rewards, *((never, done) if self.truncate else (done, never)), {}


class DoneAgentsListedEnv(StaggeredEnv):
    """Keeps agents that are done in `agents` until all are, and requires an action from each."""

    def step(self, actions):
        assert set(actions) == set(self.possible_agents)
        self.t += 1
        done = {agent: self.t == end for agent, end in zip(self.possible_agents, self.ends, strict=True)}
        self.agents = [] if self.t == max(self.ends) else self.possible_agents
        observations = {agent: np.array([i, self.t]) for i, agent in enumerate(self.possible_agents)}
        return observations, dict.fromkeys(actions, 0), done, dict.fromkeys(actions, False), {}


class SingleAgentEnv(ParallelEnv):
    """A gymnasium environment, or its id, as a parallel environment with one agent."""

    metadata: ClassVar = {}
    possible_agents: ClassVar = ["solo"]

    def __init__(self, env_id, env_kwargs=None):
        self.env = make_from_id(env_id, env_kwargs or {}) if isinstance(env_id, str) else env_id

    def observation_space(self, agent):
        return self.env.observation_space

    def action_space(self, agent):
        return self.env.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return tuple({"solo": part} for part in self.env.reset(seed=seed))

    def step(self, actions):
        outcome = self.env.step(actions["solo"])
        self.agents = [] if any(outcome[2:4]) else ["solo"]
        return tuple({"solo": part} for part in outcome)
