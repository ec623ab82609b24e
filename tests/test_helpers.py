"""The helpers fail where they could silently test nothing."""

import dqn
import pytest
from helpers import get_scripts_with_flag, parametrize_scripts, select_flags, train


def test_an_unknown_flag_fails():
    assert select_flags(dqn, gamma=0.5, n_atoms=3) == dict(gamma=0.5)
    with pytest.raises(AssertionError, match="n_atom"):
        select_flags(dqn, n_atom=3)
    with pytest.raises(AssertionError, match="n_atom"):
        get_scripts_with_flag("n_atom")
    with pytest.raises(dqn.UsageError, match="n_atom"):
        train(dqn, n_atom=3)


def test_an_empty_parametrization_fails(pytestconfig):
    with pytest.raises(AssertionError, match="empty"):
        parametrize_scripts([])
    assert pytestconfig.getini("empty_parameter_set_mark") == "fail_at_collect"
