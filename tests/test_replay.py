"""The ring buffer against a plain list of whole transitions."""

import copy

import numpy as np
import pytest
import rainbow_c51 as script
from hypothesis import given, settings
from hypothesis import strategies as st

GAMMA = 0.5
EVENTS = st.sampled_from(["step"] * 4 + ["terminal", "truncated", "lost life", "absent", "explore"])


def make_time_step(count, frame=None, episode_step=1):
    frame = np.zeros(1, np.float32) if frame is None else frame
    row = frame, np.ones(2, bool), episode_step, 0, False, np.float32(0), False
    return script.TimeStep(*(np.array([value] * count) for value in row))


class NaiveEnv:
    """One environment whose frames are numbered 1, 2, 3 ..., and every transition that it has made."""

    def __init__(self, stack_size):
        self.stack_size, self.frame, self.observation, self.transitions = stack_size, 0, None, []

    def step(self, event):
        """Return the next TimeStep's row. A frame's number is also the action that led to it."""
        self.frame += 1
        reward, is_terminal = np.float32(self.frame % 7), event in ("terminal", "lost life")
        if self.observation is None or event == "absent":
            self.interrupt()
            self.observation, self.episode_step = [self.frame] * self.stack_size, 0
        else:
            next_observation, self.episode_step = [*self.observation[1:], self.frame], self.episode_step + 1
            transition = dict(observation=self.observation, next_observation=next_observation, action=self.frame)
            transition |= dict(reward=reward, is_terminal=is_terminal, is_exploratory=event == "explore", is_last=False)
            self.transitions.append(transition)
            self.observation = next_observation
            if event in ("terminal", "truncated"):
                self.interrupt()
        frame, mask = np.float32([self.frame]), [self.frame % 3 == 0]
        return frame, mask, self.episode_step, self.frame, event == "explore", reward, is_terminal

    def interrupt(self):
        self.observation = None
        for transition in self.transitions[-1:]:
            transition["is_last"] = True

    def get_n_step_transition(self, start, n_step, cut_returns):
        first, reward, discount = self.transitions[start], 0, 1
        for transition in self.transitions[start : start + n_step]:
            if cut_returns and transition["is_exploratory"] and transition is not first:
                break
            last = transition
            reward, discount = reward + discount * last["reward"], discount * GAMMA * (not last["is_terminal"])
            if last["is_terminal"] or last["is_last"]:
                break
        return first["observation"], first["action"], reward, discount, last["next_observation"]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(1, 3), st.integers(1, 4), st.integers(1, 6), st.integers(1, 9), st.booleans())
def test_replay_agrees_with_a_list(data, num_envs, stack_size, n_step, extra_rows, cut_returns):
    row_count, envs, replay = stack_size + extra_rows, [NaiveEnv(stack_size) for _ in range(num_envs)], None
    args = script.Args(buffer_size=num_envs * row_count, frame_stack=stack_size, cut_returns=cut_returns)
    for events in data.draw(st.lists(st.lists(EVENTS, min_size=num_envs, max_size=num_envs), min_size=10, max_size=30)):
        time_step = script.TimeStep(*map(np.array, zip(*map(NaiveEnv.step, envs, events, strict=True), strict=True)))
        if replay is None or set(events) == {"absent"}:  # as --resume does
            old, replay = replay, script.PrioritizedReplayBuffer(args, time_step, 0.5)
            replay.load_state_dict(copy.deepcopy((old or replay).state_dict()))
        replay.add(time_step)

        indices = np.flatnonzero(replay.has_successor)
        assert np.array_equal(np.flatnonzero(replay.priority), indices)
        assert replay.block_sum == pytest.approx(replay.priority.sum(1))
        if len(indices):
            assert set(replay.sample_indices(20, np.random.default_rng(0))) <= set(indices)
        batch = replay.get_batch(indices, n_step, GAMMA, "cpu")
        assert batch.next_action_mask.equal(batch.next_observation[:, -1] % 3 == 0)
        columns = batch.observation[..., 0], batch.action, batch.reward, batch.discount, batch.next_observation[..., 0]
        found = list(zip(*(column.tolist() for column in columns), strict=True))
        for column, env in enumerate(envs):
            oldest = env.frame - row_count + stack_size
            starts = [start for start, item in enumerate(env.transitions) if item["observation"][-1] >= oldest]
            actual = [item for index, item in zip(indices, found, strict=True) if index % num_envs == column]
            assert sorted(actual) == sorted(env.get_n_step_transition(start, n_step, cut_returns) for start in starts)


def test_uniform_draws_are_uniform():
    replay = script.ReplayBuffer(script.Args(), 50, make_time_step(1))
    for step in range(31):
        replay.add(make_time_step(1, episode_step=step % 3))
    frequencies = np.bincount(replay.sample_indices(100_000, np.random.default_rng(0)), minlength=50) / 100_000
    assert frequencies == pytest.approx(replay.has_successor / 20, abs=0.004)


def test_an_atari_transition_takes_at_most_7500_bytes_and_saving_copies_none():
    example = make_time_step(16, np.zeros((84, 84, 1), np.uint8))
    replay = script.PrioritizedReplayBuffer(script.Args(buffer_size=1600, frame_stack=4), example, 0.5)
    replay.size = replay.capacity
    assert 84 * 84 < sum(tensor.nbytes for tensor in replay.state_dict().values()) / 1600 <= 7500
    assert replay.state_dict()["frame"].data_ptr() == replay.data.frame.ctypes.data
