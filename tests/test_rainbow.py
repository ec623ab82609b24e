"""Rainbow's components against values computed by hand, and in combination."""

import copy
import itertools
import math
from unittest.mock import Mock

import numpy as np
import pytest
import pytorch_optimizer
import rainbow_c51 as script
import torch
from helpers import load_agent, make_model, read_checkpoint, read_weights, resume, train
from test_losses import BATCH, set_output
from torch import tensor
from toy_envs import Cue

COMPONENTS = "double", "dueling", "noisy", "prioritized", "distributional"


def test_projection_matches_its_definition():
    torch.manual_seed(0)
    support = torch.linspace(-3, 5, 9)
    atoms, probs = torch.cat([6 * torch.randn(50, 9), support[None]]), torch.rand(51, 9).softmax(1)
    position = atoms.clamp(-3, 5) + 3
    expected = (probs[..., None] * (1 - (position[..., None] - torch.arange(9)).abs()).clamp(min=0)).sum(1)
    torch.testing.assert_close(script.project_distribution(atoms, probs, support), expected)


def test_projection_takes_any_number_of_atoms():
    projected = script.project_distribution(tensor([[0.25, 9.0]]), tensor([[0.8, 0.2]]), tensor([0.0, 1.0, 2.0]))
    assert projected[0].tolist() == pytest.approx([0.6, 0.2, 0.2])


def test_projection_onto_uneven_atoms_keeps_the_mean():
    torch.manual_seed(0)
    support, atoms, probs = torch.linspace(-4, 2, 9).sinh(), torch.rand(50, 9) * 30 - 27, torch.rand(50, 9).softmax(1)
    torch.testing.assert_close(script.project_distribution(atoms, probs, support) @ support, (atoms * probs).sum(1))


def test_projection_gives_no_negative_probability():
    torch.manual_seed(0)
    support = 3.7 * torch.linspace(-4, 4, 31).sinh()
    assert script.project_distribution(support.expand(500, -1), torch.rand(500, 31), support).min() >= 0


def test_a_large_penalty_leaves_atoms_for_small_returns_and_q_starts_near_0():
    _, model = make_model(script, calibrate=False)
    script.widen_support(model, BATCH._replace(reward=tensor([10.0, -1000]), discount=torch.zeros(2)))
    assert model.support[[0, -1]].tolist() == pytest.approx([-1250, 1250], rel=1e-5)
    assert (model.support.abs() < 100).sum() >= 7  # even spacing would leave 1
    assert model.compute_mean(torch.zeros(17)).item() == pytest.approx(0, abs=0.01)


def test_the_loss_is_the_weighted_kl_divergence_and_the_priority_is_unweighted():
    """The atoms -1, 0, 1 move to 0, 0.5, 1, so m = (0, 0.2 + 0.2, 0.2 + 0.4)."""
    args, model = make_model(script, n_atoms=3, v_min=-1, v_max=1, noisy=False, dueling=False)
    target, batch = copy.deepcopy(model), BATCH._replace(reward=tensor([0.5, 0.5]), discount=tensor([0.5, 0.5]))
    set_output(model, *np.log([0.5, 0.25, 0.25] * 2))
    set_output(target, *np.log([0.2, 0.4, 0.4] * 2))
    metrics, error = script.update(args, model, target, torch.optim.SGD(model.parameters(), 0), batch, tensor([1, 0.5]))
    expected = 0.4 * math.log(0.4 / 0.25) + 0.6 * math.log(0.6 / 0.25)
    assert [*error.tolist(), metrics["losses/td_loss"].item()] == pytest.approx([expected, expected, 0.75 * expected])


def test_dueling_centers_the_advantages_of_each_state_and_atom():
    network, x = script.Network(script.Args(), (4,), 3).eval(), torch.randn(5, 4)
    torch.testing.assert_close(network(x).mean(1), network.value(network.encoder(x)), atol=1e-5, rtol=0)


def test_a_noisy_layer_equals_its_noisy_weights():
    layer, x = script.NoisyLinear(16, 3, sigma=0.5), torch.randn(5, 16)
    assert layer.weight_sigma.unique().tolist() == layer.bias_sigma.unique().tolist() == [0.5 / 4]
    torch.nn.init.normal_(layer.weight_sigma)
    torch.manual_seed(0)
    e = torch.randn(19)
    e_out, e_in = (e.sign() * e.abs().sqrt()).split([3, 16])
    expected = x @ (layer.weight + layer.weight_sigma * e_out.outer(e_in)).T + layer.bias + layer.bias_sigma * e_out
    torch.manual_seed(0)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer.eval()(x), x @ layer.weight.T + layer.bias)


def test_noise_is_new_for_every_action_and_update(monkeypatch):
    calls, forward = [], script.Network.forward

    def record_call(network, x):
        calls.append((id(network), forward(network, x).equal(forward(network, x))))
        return forward(network, x)

    monkeypatch.setattr(script.Network, "forward", record_call)
    train(script, total_timesteps=80, learning_starts=40, eval_frequency=48, eval_episodes=1)
    assert {is_repeatable for network, is_repeatable in calls if network == calls[0][0]} == {False}
    assert len({network for network, is_repeatable in calls if not is_repeatable}) == 2  # the target too
    assert calls[-1][1]  # but not in evaluation


def test_a_little_probability_on_the_opposite_bound_does_not_stop_the_support_from_growing():
    """The next value, 90, is rounded to the top atom."""
    _, model = make_model(script, noisy=False, dueling=False, n_atoms=3)
    model.support[:] = tensor([-100, 0, 100])
    set_output(model, *np.log([0.05, 1e-9, 0.95] * 2))
    script.widen_support(model, BATCH._replace(reward=torch.ones(2), discount=torch.ones(2)))
    assert model.support[-1].item() == pytest.approx(1.25 * 101)


@pytest.mark.parametrize(("outlier_count", "expected"), [(1, 100), (4, 1.25 * 101)])
def test_a_few_values_at_a_bound_do_not_widen_the_support(outlier_count, expected):
    _, model = make_model(script, noisy=False, dueling=False, n_atoms=3)
    model.support[:] = tensor([-100, 0, 100])
    set_output(model, *np.log([1e-9, 1e-9, 1] * 2))
    discount = (torch.arange(20) < outlier_count).float()
    batch = BATCH._replace(reward=torch.ones(20), discount=discount, next_observation=torch.zeros(20, 1, 4))
    script.widen_support(model, batch)
    assert model.support[-1].item() == pytest.approx(expected)


@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=5)), ids=str)
def test_each_combination_learns_a_delayed_reward(switches):
    flags = dict(total_timesteps=720, learning_starts=200, batch_size=16, anneal_lr=False, n_step=1 + sum(switches) % 3)
    observations = "bool_image" if sum(switches) in (0, 5) else "discrete"
    flags |= dict(zip(COMPONENTS, switches, strict=True), num_envs=16, shift=0)
    agent = load_agent(script, train(script, "Cue", dict(observations=observations, delay=True), **flags))
    assert agent.act(Cue(observations).cues).tolist() == [-1, 1]
    assert agent.q_values(Cue(observations).cues).max(1) == pytest.approx(0.9, abs=0.25)


@pytest.mark.parametrize(("epsilon", "expected"), [(0.8, 0.97), (0.7, 0)])
def test_actions_repeat_only_while_epsilon_is_high(epsilon, expected, monkeypatch):
    monkeypatch.setattr(script, "select_actions", select_actions := Mock(wraps=script.select_actions))
    train(script, total_timesteps=40, learning_starts=16, start_e=epsilon, end_e=epsilon, persistence=0.97)
    assert select_actions.call_args.args[2:4] == pytest.approx((epsilon, expected))


def test_without_prioritization_every_priority_is_1():
    replay = read_checkpoint(train(script, "CartPole-v1", total_timesteps=240, prioritized=False))["replay"]
    assert replay["priority"].unique().tolist() == [0, 1]


def test_laprop_matches_steps_by_hand_and_pytorch_optimizer():
    ours, theirs = (torch.zeros(5, requires_grad=True) for _ in range(2))
    options = dict(lr=0.1, betas=(0.5, 0.75), eps=1e-15)
    optimizers = script.LaProp([ours], options), pytorch_optimizer.LaProp([theirs], **options)
    gradients = torch.randn(50, 5, generator=torch.Generator().manual_seed(0))
    for index, gradient in enumerate(gradients):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert index or ours.allclose(-0.1 * gradient.sign())
    torch.testing.assert_close(ours, theirs)


def test_laprop_trains_and_resumes():
    laprop, adam = (train(script, "CartPole-v1", optimizer=name, total_timesteps=240) for name in ("laprop", "adam"))
    assert not read_weights(laprop).allclose(read_weights(adam))
    assert resume(script, laprop, total_timesteps=280)["args"]["adam_eps"] == 1e-15
    assert read_checkpoint(laprop)["optimizer"]["state"][0]["t"] == 20


def test_the_noise_scales_have_their_own_learning_rate():
    groups = read_checkpoint(train(script, total_timesteps=8, anneal_lr=False))["optimizer"]["param_groups"]
    assert [group["lr"].item() for group in groups] == pytest.approx([5e-3, 5e-3 * 0.03])
    assert len(groups[1]["params"]) == 8


@pytest.mark.parametrize("max_shift", [1, 2])
def test_a_shift_moves_each_image_whole_and_every_offset_occurs(max_shift):
    torch.manual_seed(0)
    x = torch.zeros(400, 2, 7, 9)
    x[:, 0, 3, 4], x[:, 1, 3, 4] = -1, -2
    shifted = script.shift_randomly(x, max_shift).clamp(max=0)
    positions = shifted[:, 0].nonzero()
    assert positions[:, 0].tolist() == list(range(400))
    assert shifted[:, 1].equal(2 * shifted[:, 0])
    offsets = {(row - 3, column - 4) for _, row, column in positions.tolist()}
    assert offsets == set(itertools.product(range(-max_shift, max_shift + 1), repeat=2))


def test_a_shifted_board_never_equals_another():
    torch.manual_seed(0)
    boards = torch.zeros(400, 1, 8, 8)
    boards[:200, :, 3, 3] = boards[200:, :, 3, 4] = 1
    assert len(script.shift_randomly(boards, 1).unique(dim=0)) == 18


def test_shifts_change_training_and_not_acting():
    plain, shifted = (train(script, "toy_envs:Catch-v0", total_timesteps=220, shift=shift) for shift in (0, 1))
    assert not read_weights(plain).allclose(read_weights(shifted))
    q_values = load_agent(script, shifted).q_values([np.eye(28, dtype=np.uint8)] * 8)
    assert q_values == pytest.approx(q_values[[0] * 8], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("shape", "is_training", "has_instructions", "is_exact"),
    [
        ((42, 42, 1), True, True, False),
        ((4,), True, True, True),
        ((9, 9, 1), False, True, True),
        ((9, 9, 1), True, False, True),
    ],
)
def test_bfloat16_is_only_for_training_on_images(shape, is_training, has_instructions, is_exact, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    outputs = []
    for bfloat16 in True, False:
        torch.manual_seed(0)
        model = make_model(script, np.zeros(shape, np.float32), bfloat16=bfloat16)[1].train(is_training)
        outputs.append(model.compute_logits(torch.randn(4, 1, *shape)))
    assert outputs[0].equal(outputs[1]) == is_exact
    torch.testing.assert_close(*outputs, atol=0.05, rtol=0)
