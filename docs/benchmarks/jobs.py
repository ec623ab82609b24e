"""Turn a suite and the environment variables into jobs."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

from sources import ROOT, Sources, compute_hash, find_sources
from suites import SUITES, Flags, Variants


class Settings(NamedTuple):
    scripts: list[list[str]]  # each script, followed by its own flags
    env_ids: list[str]
    seeds: list[int]
    flags: Flags
    baseline: str
    max_workers: int | None
    cpu_count: int | None
    output_directory: Path
    report_directory: Path


class Job(NamedTuple):
    script: Path
    flags: Flags
    sources: Sources
    run_directory: Path


def parse_settings(variables: Mapping[str, str]) -> Settings:
    def parse_list(name: str) -> list[str]:
        return variables.get(name, "").replace(",", " ").split()

    for name in "JOBS", "CPUS":
        if not re.fullmatch("([1-9][0-9]*)?", variables.get(name, "")):
            raise ValueError(f"{name} must be a positive integer, not {variables[name]}")
    entries = [re.split(r"\s+(?=--)|$", entry, maxsplit=1) for entry in shlex.split(variables.get("SCRIPTS", ""))]
    scripts = [[script, *shlex.split(flags)] for script, flags in entries]
    seeds, flags = [*map(int, parse_list("SEEDS"))], parse_flags(shlex.split(variables.get("FLAGS", "")))
    max_workers, cpu_count = (int(variables.get(name) or 0) or None for name in ("JOBS", "CPUS"))
    output = Path(variables.get("OUT") or "runs/benchmark").resolve()
    report, baseline = Path(variables.get("REPORT") or output), variables.get("BASELINE", "")
    return Settings(scripts, parse_list("ENVS"), seeds, flags, baseline, max_workers, cpu_count, output, report)


def parse_flags(words: list[str]) -> Flags:
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            groups.append(word[2:].split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise ValueError(f"expected a --flag before {word}")
    flags: Flags = {}
    for name, *values in groups:
        name = name.replace("-", "_")
        if values:
            flags[name] = tuple(values) if values[1:] else values[0]
        else:
            flags[name.removeprefix("no_")] = not name.startswith("no_")
    return flags


def format_flags(flags: Flags) -> Iterator[str]:
    for name, value in flags.items():
        yield ("--no-" if value is False else "--") + name.replace("_", "-")
        yield from map(str, value if isinstance(value, tuple) else [] if isinstance(value, bool) else [value])


def get_report_path(suite: str, settings: Settings) -> Path:
    """A sweep that changes the suite does not overwrite the suite's report."""
    changes = settings.scripts, settings.env_ids, settings.seeds, settings.flags
    return settings.report_directory / (f"{suite}-{compute_hash(changes)}" if any(changes) else suite)


def select_variants(
    variants: Variants, suite_scripts: set[str], entries: list[list[str]]
) -> Iterator[tuple[str, str, Flags, Flags]]:
    """Yield the label, script, suite flags and user flags of each variant that SCRIPTS asks for, or of all."""
    if not entries:
        yield from ((label, script, flags, {}) for label, (script, flags) in variants.items())
    stems = [Path(script).stem for script in {entry[0] for entry in entries}]
    for script, *words in entries:
        name = Path(script).stem if stems.count(Path(script).stem) == 1 else script
        for label, (candidate, flags) in (variants if script in suite_scripts else {name: (script, {})}).items():
            if candidate == script:
                yield " ".join([label, *words]), script, flags, parse_flags(words)


def plan_jobs(suite: str, settings: Settings) -> list[Job]:
    """A run directory's name has a hash of the flags, the code and the data, so a change to any is a new run."""
    grids, jobs = SUITES[suite][1], {}
    get_sources = cache(lambda script, *values: find_sources(script, [*values]))
    suite_scripts = {script for grid in grids for script, _ in grid.variants.values()}
    new_ids = [env_id for env_id in settings.env_ids if not any(env_id in grid.env_ids for grid in grids)]
    for grid in grids:  # an environment keeps the settings of the grid that lists it, and a new one takes the first's
        selected = [env_id for env_id in settings.env_ids if env_id in grid.env_ids + new_ids * (grid is grids[0])]
        env_ids = (selected if grids[1:] else settings.env_ids) if settings.env_ids else grid.env_ids
        variants = select_variants(grid.variants, suite_scripts, settings.scripts)
        seeds = settings.seeds or range(grid.first_seed, grid.first_seed + grid.seed_count)
        for seed, env_id, (label, name, variant_flags, user_flags) in product(seeds, env_ids, variants):
            script = Path(name).resolve() if name.endswith(".py") else ROOT / f"algos/{name}.py"
            flags, user_flags = grid.flags | variant_flags, settings.flags | user_flags
            if user_flags.get("preset", "fast") != "fast":  # the preset's own length applies
                flags.pop("total_timesteps", None)
            sources = get_sources(script, env_id, *format_flags(flags | user_flags))
            flags = dict(env_id=env_id, exp_name=label, seed=seed) | flags | user_flags
            config_hash = compute_hash([*format_flags(flags)], sources.code_hash, sources.input_hash)
            directory_name = re.sub(r"[^\w.-]", "_", f"{env_id}__{label[:60]}__{seed}__{config_hash}")
            jobs[directory_name] = Job(script, flags, sources, settings.output_directory / directory_name)
    return [*jobs.values()]


def count_cores(flags: Flags) -> int:
    """Count torch's threads, one more for the emulators on Atari, and the environment processes."""
    is_atari, preset = bool(re.search("^ALE/|NoFrameskip", flags["env_id"])), flags.get("preset", "fast")
    thread_count = int(float(flags.get("threads", 0 if is_atari and preset != "fast" else 1))) or 4
    return thread_count + is_atari + int(float(flags.get("num_envs", 8))) * flags.get("processes", False)


def is_finished(run_directory: Path) -> bool:
    """A run that is being extended still has the result.json of its earlier length."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        result, args = (json.loads((run_directory / name).read_bytes()) for name in ("result.json", "args.json"))
        return result["args"]["total_timesteps"] == args["total_timesteps"]
    return False
