"""benchmark.sh: what it plans, skips, resumes and reports."""

import json
import os
import shlex
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import jobs
import pytest
import rainbow_c51
import suites
from helpers import ROOT, SCRIPTS, parse_args, read_episodes, wait_until

SHORT = "--total-timesteps 400 --learning-starts 200 --eval-episodes 2"
OUT = Path("my runs")
# Writes a finished run without importing torch.
FAKE_SCRIPT = """
import itertools, json, pathlib, sys, time
flags = {name[2:].replace("-", "_"): value for name, value in itertools.batched(sys.argv[1:], 2)}
assert flags["env_id"] != "Nothing-v0"
while time.process_time() < 0.2:
    pass
directory = pathlib.Path(flags["run_dir"])
directory.mkdir()
result = dict(args=flags, steps=int(flags["total_timesteps"]), seconds=1, eval_return=1, episodes=0)
files = {"args.json": json.dumps(flags), "result.json": json.dumps(result), "episodes.csv": "step,seconds,return"}
for name, text in (files | {"model.pt": "", "checkpoint.pt": ""}).items():
    (directory / name).write_text(text)
"""


def start_benchmark(*words, **variables):
    defaults = dict(PYTHON=sys.executable, OUT=str(OUT), SCRIPTS="dqn", SEEDS="1", FLAGS=SHORT)
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen([ROOT / "benchmark.sh", *words], env=os.environ | defaults | variables, **pipes)


def run_benchmark(*words, **variables):
    process = start_benchmark(*words, **variables)
    return process.communicate()[0], process.returncode


def plan_jobs(suite="quick", **variables):
    return jobs.plan_jobs(suite, jobs.parse_settings(variables))


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("suite", [name for name, (_, grids) in suites.SUITES.items() if grids])
def test_every_run_of_every_suite_has_valid_flags(suite):
    planned, scripts = plan_jobs(suite, SEEDS="1"), {script.ALGORITHM: script for script in SCRIPTS}
    assert planned
    for job in planned:
        assert parse_args(scripts[job.script.stem], jobs.format_flags(job.flags)).seed == 1


def test_the_users_flags_win_in_any_spelling():
    (job,) = plan_jobs(SCRIPTS="'rainbow_c51 --noisy'", FLAGS="--no-noisy --no_double --v_min=-3 --hidden-sizes 8 4")
    args = parse_args(rainbow_c51, [*jobs.format_flags(job.flags)])
    assert (args.noisy, args.double, args.v_min, args.hidden_sizes) == (True, False, -3, (8, 4))


def test_a_dry_run_prints_the_commands_and_writes_nothing():
    games = "ALE/Qbert-v5 ALE/Seaquest-v5"
    text, status = run_benchmark("atari", "--dry-run", SCRIPTS="rainbow_c51", ENVS=games, FLAGS="--preset paper")
    commands = [shlex.split(line) for line in text.splitlines()]
    assert [command[3] for command in commands] == games.split()
    assert all("paper" in command and command[1].endswith("rainbow_c51.py") for command in commands)
    assert (status, list(Path().iterdir())) == (0, [])


def test_a_failure_stops_nothing_and_only_the_same_run_is_skipped():
    Path("fake.py").write_text(FAKE_SCRIPT)
    run_fake = partial(run_benchmark, SCRIPTS="fake.py")
    text, status = run_fake(ENVS="Nothing-v0 CartPole-v1")
    (result,) = OUT.glob("*/result.json")
    assert status == 1
    assert f"FAILED: see {OUT.resolve()}/Nothing-v0" in text
    (report,) = OUT.glob("*.md")
    assert "Missing or unfinished: Nothing-v0" in report.read_text()
    assert report.name != "quick.md"
    assert (result.parent / "model.pt").exists()
    assert not (result.parent / "checkpoint.pt").exists()
    assert json.loads(report.with_suffix(".jsonl").read_text())["cpu_seconds"] >= 0.2

    before = result.read_bytes()
    text, status = run_fake()
    assert ("1 of 1 runs are finished already" in text, status, result.read_bytes()) == (True, 0, before)
    assert "# finished" in run_fake("-n")[0]
    assert "# finished" not in run_fake("-n", FLAGS=f"{SHORT} --gamma 0.5")[0]


def test_an_edited_script_is_another_run():
    def get_run_directory(source):
        Path("mine.py").write_text(source)
        return plan_jobs(SCRIPTS="mine.py")[0].run_directory

    assert get_run_directory("x = 1") == get_run_directory("x = 1  # a comment") != get_run_directory("x = 2")


PROJECT = {
    "code/mine.py": "import layers, importlib\nimportlib.import_module('plugin')\n",
    "code/layers.py": "",
    "code/plugin.py": "",
    "game/__init__.py": "",
    "game/board.py": "import numpy, prices\nfrom . import rules\nLEVEL = 'level.txt'\n",
    "game/rules.py": "from .board import x\n",
    "game/level.txt": "",
    "prices.py": "",
    "inner.py": "",
    "my data.csv": "",
    "start.pt": "",
}


@pytest.mark.parametrize("edited", PROJECT)
def test_an_edit_to_any_local_input_is_another_run(edited):
    flags = """--load-model start.pt --env-kwargs '{"env_id": "inner:Env", "path": "my data.csv"}'"""
    plan = partial(plan_jobs, SCRIPTS="code/mine.py", ENVS="game.board:Board", FLAGS=flags)
    write_files(PROJECT)
    before = plan()[0].run_directory
    write_files({"unused.py": "x = 1", "code/unused.py": "x = 1"})
    assert plan()[0].run_directory == before
    write_files({edited: PROJECT[edited] + "x = 1"})
    assert plan()[0].run_directory != before


def test_an_edit_changes_no_run_that_is_waiting():
    """Each run edits the script and its module. A file beside the module is still found through __file__."""
    script = "import helper, pathlib\nprint(helper.TEXT)\nfor name in 'mine', 'helper':\n"
    script += "    pathlib.Path(f'code/{name}.py').write_text('raise SystemExit')\n"
    helper = "import pathlib\nTEXT = pathlib.Path(__file__).with_suffix('.txt').read_text()"
    write_files({"code/mine.py": script, "code/helper.py": helper, "code/helper.txt": "original"})
    run_benchmark(SCRIPTS="code/mine.py", SEEDS="1 2", JOBS="1")
    assert [log.read_text() for log in OUT.glob("*.log")] == ["original\n"] * 2


def test_only_the_suite_itself_writes_the_suites_report():
    names = [jobs.get_report_path("quick", jobs.parse_settings(dict(SEEDS=seeds))).name for seeds in ("", "1", "1 2")]
    assert (names[0], len(set(names))) == ("quick", 3)


@pytest.mark.parametrize(
    ("flags", "steps"), [("", 200_000), ("--preset=data-efficient", 100_000), ("--preset paper --total-timesteps 7", 7)]
)
def test_a_preset_keeps_its_length(flags, steps):
    assert parse_args(rainbow_c51, jobs.format_flags(plan_jobs("games", FLAGS=flags)[0].flags)).total_timesteps == steps


def test_each_script_gets_its_own_flags_and_is_compared_with_the_baseline():
    Path("fake.py").write_text(FAKE_SCRIPT)
    text, status = run_benchmark(SCRIPTS="fake.py 'fake.py --total-timesteps 320 --n-step 1'", BASELINE="fake")
    results = [json.loads(path.read_text()) for path in OUT.glob("*/result.json")]
    assert sorted((result["steps"], "n_step" in result["args"]) for result in results) == [(320, True), (400, False)]
    assert ("Difference from fake" in text, status) == (True, 0)


def test_two_scripts_of_one_name_get_two_labels():
    Path("dqn.py").touch()
    assert [job.flags["exp_name"] for job in plan_jobs(SCRIPTS="dqn ./dqn.py")] == ["dqn", "./dqn.py"]


def test_a_run_starts_no_more_threads_than_its_cores():
    """ALE's thread count is os.process_cpu_count()."""
    Path("show.py").write_text("import os\nprint(os.process_cpu_count(), os.environ['OMP_NUM_THREADS'])")
    run_benchmark(SCRIPTS="show.py", CPUS="37")
    assert [log.read_text() for log in OUT.glob("*.log")] == ["37 37\n"]


def test_runs_are_spread_over_the_visible_gpus():
    Path("show.py").write_text("import os\nprint(os.environ['CUDA_VISIBLE_DEVICES'])")
    run_benchmark(SCRIPTS="show.py", SEEDS="1 2 3 4", JOBS="4", CUDA_VISIBLE_DEVICES="3,5")
    assert sorted(log.read_text().strip() for log in OUT.glob("*.log")) == ["3", "3", "5", "5"]


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 1),
        (dict(ENVS="ALE/Pong-v5"), 2),
        (dict(FLAGS="--threads 3 --processes --num_envs=4"), 7),
        (dict(CPUS="6"), 6),
    ],
)
def test_a_slurm_task_asks_for_the_cores_that_its_run_uses(variables, cores):
    assert f"--cpus-per-task={cores}" in shlex.split(run_benchmark("--slurm", "-n", **variables)[0])


def test_an_interrupted_suite_resumes():
    flags = dict(FLAGS="--total-timesteps 2e4 --train-frequency 1000 --eval-episodes 1", ENVS="docs.examples.maze:Maze")
    with start_benchmark(**flags) as process:
        wait_until(lambda: any(path.stat().st_size > 100 for path in OUT.glob("*/episodes.csv")))
        process.send_signal(signal.SIGTERM)
    (checkpoint,) = OUT.glob("*/checkpoint.pt")
    rows = read_episodes(checkpoint.parent)
    assert run_benchmark(**flags)[1] == 0
    assert read_episodes(checkpoint.parent)[: len(rows)] == rows
    assert json.loads((checkpoint.parent / "result.json").read_text())["args"]["resume"]


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        (["slow"], {}, "invalid choice"),
        ([], dict(JOBS="0"), "JOBS must be"),
        ([], dict(SEEDS="one"), "'one'"),
        ([], dict(FLAGS="gamma 0.9"), "expected a --flag"),
        ([], dict(SCRIPTS="ppo"), "ppo.py"),
        ([], dict(FLAGS="--exp-name 'open"), "quotation"),
    ],
)
def test_bad_input_is_refused(words, variables, cause):
    text, status = run_benchmark(*words, **variables)
    assert (cause in text, status, OUT.exists()) == (True, 2, False)
