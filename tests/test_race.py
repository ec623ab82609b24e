"""The race against Stable-Baselines3: when a run stops, what its clock counts, and how misses are reported."""

import dqn
import pytest
import race
from race import PEER, Timing


@pytest.fixture
def evaluations(monkeypatch):
    """Replace both programs' evaluations by ones that score 100, 200, ... and take 1,000 simulated seconds."""
    scores, get_time = [], race.time.perf_counter

    def evaluate(*_):
        scores.append(100 * (len(scores) + 1))
        return scores[-1]

    monkeypatch.setattr(race, "EVAL_FREQUENCY", 200)
    monkeypatch.setattr(race.time, "perf_counter", lambda: get_time() + 1000 * len(scores))
    monkeypatch.setattr(race, "evaluate_policy", lambda *_: (evaluate(), 0))
    monkeypatch.setattr(dqn, "evaluate", lambda *_: dict(eval_return=evaluate(), eval_capped=0))
    return scores


def test_a_script_stops_at_the_goal_and_is_not_charged_for_evaluations(evaluations):
    timing = race.race_script("dqn", "CartPole-v1", 1, goal=300)
    assert timing.has_reached_goal
    assert 0 < timing.seconds < 1000
    assert evaluations == [100, 200, 300, 400]  # the last is the finished run's


@pytest.mark.parametrize(("timeout", "expected_scores"), [(999, [100, 200, 300]), (0, [])])
def test_the_peer_stops_at_the_goal_or_the_timeout(evaluations, timeout, expected_scores):
    timing = race.race_peer("CartPole-v1", 1, goal=300, timeout=timeout)
    assert evaluations == expected_scores
    assert timing.has_reached_goal == bool(expected_scores)


def test_a_miss_is_infinite_for_a_script_and_a_lower_bound_for_the_peer():
    def summarize(own, peer):
        own, peer = ([Timing(abs(seconds), seconds > 0) for seconds in row] for row in (own, peer))  # a miss is < 0
        row, peer_row = race.summarize_timings("CartPole-v1", {"dqn": own, PEER: peer})
        return row["Median"], peer_row["Median"], row["Speedup"]

    assert summarize([10, 20, -5], [50, 60, -90]) == ("20.0", "60.0", "3.0")
    assert summarize([10, 20, 30], [70, -60, 50]) == ("20.0", "over 60.0", "over 3.0")
    assert summarize([10, -20, -30], [50, 60, 70]) == ("not reached", "60.0", "")
