"""Run a suite locally or on Slurm, and write its report. Finished runs are skipped, and interrupted ones resumed.
The report needs the benchmark extra: pip install -e ".[benchmark]"

Environment variables:
  SCRIPTS   scripts to run instead of the suite's: names in algos/, or paths to your copies.
            Quote one together with its own flags: SCRIPTS="dqn 'dqn --n-step 3'"
  ENVS      environment ids instead of the suite's
  SEEDS     seeds instead of the suite's, such as "1 2 3"
  FLAGS     more flags for every run, quoted as in a shell
  BASELINE  the row that the others are compared with
  JOBS      concurrent runs (default: one per core; on Slurm, no limit)
  CPUS      cores per run (default: an equal share; on Slurm, as many as its flags use)
  OUT       the directory for the runs (default: runs/benchmark)
  REPORT    the directory for the table and figure (default: OUT)
  PYTHON    the interpreter
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import slurm
from filelock import FileLock
from jobs import Job, Settings, count_cores, format_flags, get_report_path, is_finished, parse_settings, plan_jobs
from sources import ROOT, compute_hash, write_snapshot
from suites import SUITES
from worker import Task, get_command, run_tasks


def make_task(job: Job, settings: Settings, core_count: int) -> Task:
    """Fix everything about a run that a later edit, or a node's core count, could change."""
    script = write_snapshot(job.sources, settings.output_directory)
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))  # for docs.examples
    variables = dict(PYTHONPATH=search_path, OMP_NUM_THREADS=str(core_count), PYTHON_CPU_COUNT=str(core_count))
    command = [sys.executable, str(script), *format_flags(job.flags)]
    return dict(
        command=command, run_directory=str(job.run_directory), variables=variables, input_hash=job.sources.input_hash
    )


def run_suite(options: argparse.Namespace, settings: Settings, jobs: list[Job]) -> int:
    pending = {index: job.run_directory for index, job in enumerate(jobs) if not is_finished(job.run_directory)}
    uses_slurm, local_cores = options.slurm and pending, os.process_cpu_count() or 1
    worker_count = min(settings.max_workers or local_cores, len(pending)) or 1
    core_count = max(count_cores(job.flags) for job in jobs) if uses_slurm else max(1, local_cores // worker_count)
    core_count, report_path = settings.cpu_count or core_count, get_report_path(options.suite, settings)
    manifest_name = f"{options.suite}-{compute_hash([job.run_directory for job in jobs], core_count)}.json"
    manifest_path = settings.output_directory / "manifests" / manifest_name
    report_command = [sys.executable, str(Path(__file__).with_name("report.py")), f"--out={report_path}"]
    report_command += [f"--baseline={settings.baseline}", str(manifest_path)]

    if options.dry_run and uses_slurm:
        print(shlex.join(slurm.get_array_command(manifest_path, core_count, [*pending], settings.max_workers)))
    elif options.dry_run:
        for index, job in enumerate(jobs):
            command = get_command([sys.executable, str(job.script), *format_flags(job.flags)], job.run_directory)
            print(shlex.join(command) if index in pending else f"# finished: {job.run_directory.name}")
    if options.dry_run:
        return 0

    with FileLock(manifest_path.with_name(".lock")):
        tasks = [make_task(job, settings, core_count) for job in jobs]
        manifest_path.with_suffix(".part").write_text(json.dumps(tasks, indent=2))
        manifest_path.with_suffix(".part").replace(manifest_path)
        if uses_slurm:
            message = slurm.submit(manifest_path, core_count, pending, settings.max_workers, report_command)
            print(f"{message}; the report will be {report_path}.md")
            return 0
    if not options.report_only:
        print(f"{len(jobs) - len(pending)} of {len(jobs)} runs are finished already", flush=True)
        has_device = any(":" in job.flags.get("device", "") for job in jobs)
        gpus = list_gpus() if worker_count > 1 and not has_device else []
        run_tasks(tasks, [dict(CUDA_VISIBLE_DEVICES=gpus[i % len(gpus)]) if gpus else {} for i in range(worker_count)])
    return subprocess.call(report_command)


def list_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return [*map(str, range(import_module("torch").cuda.device_count()))]


def main() -> int:
    lines = [f"  {name:15}{description}" for name, (description, _) in SUITES.items()]
    epilog = "\n".join(["Suites, with approximate times on two cores:", *lines])
    parser = argparse.ArgumentParser("./benchmark.sh", None, __doc__, epilog, [], argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", default="quick", choices=SUITES, metavar="SUITE")
    parser.add_argument("-n", "--dry-run", action="store_true", help="print the commands and run nothing")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--slurm", action="store_true", help="submit a job array; sbatch reads SBATCH_* variables")
    mode.add_argument("--report-only", action="store_true", help="write the report, and run nothing")
    options = parser.parse_args()
    try:
        settings = parse_settings(os.environ)
        jobs = plan_jobs(options.suite, settings)
    except (OSError, ValueError, SyntaxError) as error:
        parser.error(f"invalid environment variable: {error}")
    if not (options.dry_run or all(map(find_spec, ["matplotlib", "pandas", "scipy"]))):
        parser.error(f"the report needs the benchmark extra: pip install -e {shlex.quote(f'{ROOT}[benchmark]')}")
    if not SUITES[options.suite][1]:  # speed and race are programs, not grids
        if options.slurm or options.report_only:
            parser.error(f"{options.suite} runs locally, and writes its own table")
        program = Path(__file__).with_name(f"{options.suite}.py")
        command = [sys.executable, str(program), f"--out={get_report_path(options.suite, settings)}"]
        print(shlex.join(command))
        return 0 if options.dry_run else subprocess.call(command)
    if not jobs:
        parser.error("this suite has no run for those SCRIPTS and ENVS")
    return run_suite(options, settings, jobs)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted; the same command resumes")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
