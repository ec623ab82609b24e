"""Definitions that scripts share are identical, and each script is standalone."""

import ast
import functools
import itertools
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import copies
import pytest
from helpers import PATHS, ROOT, SCRIPTS, get_flag_names, parametrize_scripts

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def get_package_names(requirements):
    return {re.match(r"[\w-]+", requirement)[0].replace("-", "_") for requirement in requirements}


def test_shared_definitions_are_identical(monkeypatch):
    monkeypatch.setattr(copies, "get_definitions", functools.cache(copies.get_definitions))
    found = {(a.name, b.name): list(copies.get_differences(a, b)) for a, b in itertools.combinations(PATHS, 2)}
    assert not any(found.values()), "run python tests/copies.py on the script that you edited"
    for path in PATHS:
        assert {"ReplayBuffer", "Run", "EnvAdapter.encode", "main", "FORMAT"} <= copies.get_definitions(path).keys()


@pytest.mark.parametrize(
    ("scripts", "names"),
    [
        ("dqn dqn_per dqn_icm", "Network Model"),
        ("dqn expected_sarsa_softmax", "Network"),
        ("rainbow_c51 rainbow_multi_agent", "Network Model update"),
    ],
)
def test_related_scripts_share_more(scripts, names):
    definitions = [copies.get_definitions(ROOT / f"algos/{script}.py") for script in scripts.split()]
    for name in names.split():
        assert len({own[name] for own in definitions}) == 1


def test_the_tool_copies_only_shared_edits():
    algos = shutil.copytree(ROOT / "algos", Path("algos"))
    source, other = algos / "dqn.py", algos / "dqn_per.py"
    original, edit = other.read_text(), ("@torch.inference_mode()", "@torch.no_grad()")
    source.write_text(source.read_text().replace(*edit).replace("# Store the last step", "# Keep the last step"))
    assert list(copies.get_differences(source, other)) == ["Model.predict"]
    copies.copy_definitions(source)
    assert other.read_text() == original.replace(*edit)


def test_a_renamed_copy_runs_alone():
    shutil.copy(ROOT / "algos/rainbow_c51.py", "mine.py")
    flags = "--total-timesteps 200 --learning-starts 100 --eval-episodes 1".split()
    subprocess.run([sys.executable, "-I", "mine.py", *flags], check=True)
    assert len(list(Path("runs").glob("CartPole-v1__mine__1__*/result.json"))) == 1


@parametrize_scripts(SCRIPTS)
def test_the_header_lists_what_the_script_imports(script):
    source = Path(script.__file__).read_text()
    header = tomllib.loads(re.sub("(?m)^# ", "", re.search(r"# /// script\n(.*?)# ///", source, re.DOTALL)[1]))
    nodes = list(ast.walk(ast.parse(source)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    declared = get_package_names(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["multi-agent"])
    assert imported <= get_package_names(header["dependencies"]) <= declared


@parametrize_scripts(SCRIPTS)
def test_every_flag_and_definition_is_used(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert get_flag_names(script) <= {node.attr for node in attributes if ast.unparse(node.value).endswith("args")}
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert {name for name in copies.get_definitions(Path(script.__file__)) if "." not in name} <= used | {"make_args"}


@parametrize_scripts(SCRIPTS)
def test_each_script_has_a_command(script):
    assert PROJECT["scripts"]["onefile-" + script.ALGORITHM.replace("_", "-")] == f"{script.__name__}:main"
