"""A saved file never selects what is imported or called."""

import json
import sys
from pathlib import Path

import dqn
import pytest
import rainbow_multi_agent
import torch
from helpers import parametrize_scripts, parse_args, train


def overwrite_saved_args(script, **flags):
    """Write a run whose files all hold `flags`."""
    for path in train(script, script.Args.env_id, total_timesteps=4, run_dir="run").glob("*.pt"):
        saved = torch.load(path)
        torch.save(saved | {"args": saved["args"] | flags}, path)


@parametrize_scripts([dqn, rainbow_multi_agent])
@pytest.mark.parametrize(
    ("env_id", "env_kwargs"),
    [
        ("os:mkdir", {"path": "x"}),
        ("planted:Anything-v0", {}),
        ("GymV26Environment-v0", {"env_id": "planted:Anything-v0"}),
        ("CartPole-v1", {"options": [{"planted": 1}]}),
    ],
)
def test_a_file_that_names_code_is_refused_with_the_flags_to_repeat(script, env_id, env_kwargs):
    Path("planted.py").write_text("import os\nos.mkdir('x')")
    overwrite_saved_args(script, env_id=env_id, env_kwargs=json.dumps(env_kwargs))
    for words in ["--evaluate", "run/model.pt"], ["--load-model", "run/model.pt"], ["--resume", "run"]:
        with pytest.raises(SystemExit, match=f"add --env-id {env_id} --env-kwargs"):
            parse_args(script, words)
    with pytest.raises(script.UsageError, match="if you trust"):
        script.load_agent("run/model.pt")
    assert not Path("x").exists()
    assert "planted" not in sys.modules


def test_a_dotted_name_is_not_imported_by_the_multi_agent_script():
    Path("planted.py").write_text("import os\nos.mkdir('x')")
    overwrite_saved_args(rainbow_multi_agent, env_id="planted.make_env")
    with pytest.raises(rainbow_multi_agent.UsageError, match="module:callable"):
        rainbow_multi_agent.load_agent("run/model.pt")
    assert not Path("x").exists()


def test_repeating_the_id_does_not_trust_saved_text():
    overwrite_saved_args(dqn, env_id="toy_envs:Cue", env_kwargs='{"observations": "dict"}')
    with pytest.raises(dqn.UsageError, match="if you trust"):
        dqn.load_agent("run/model.pt", env_id="toy_envs:Cue")


def test_a_registered_id_with_numbers_opens_alone():
    run_directory = train(dqn, "FrozenLake-v1", dict(is_slippery=False), total_timesteps=8)
    assert dqn.load_agent(run_directory / "model.pt").env.spec.kwargs["is_slippery"] is False


def test_a_flag_replaces_the_saved_environment():
    overwrite_saved_args(dqn, env_id="os:mkdir")
    assert parse_args(dqn, ["--load-model", "run/model.pt", "--env-id", "Acrobot-v1"]).env_id == "Acrobot-v1"


def test_a_file_does_not_select_where_a_run_writes():
    overwrite_saved_args(dqn, run_dir="elsewhere")
    dqn.train(dqn.Args(resume="run", total_timesteps=16))
    assert [path.name for path in Path().iterdir()] == ["run"]
