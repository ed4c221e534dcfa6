"""Runs a night's jobs one after another, merges their results, and compares them with the night before.

Run it again after an interruption, and it continues with the first job that has no complete result.
"""

import argparse
import json
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

from nightly_jobs import Job, linux_jobs, macos_jobs

from llm_conformance.adapters.errors import CannotJudge

COMMAND = str(Path(sys.executable).with_name("llm-conformance"))
MERGED_RESULTS = Path("site", "results.json")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/nightly", description=__doc__)
    parser.add_argument(
        "--date",
        type=date.fromisoformat,
        help=(
            "selects the seed and the deep searches; default: the last night if it is unfinished, else today"
        ),
    )
    parser.add_argument("--job", action="append", default=[], help="run only this job (repeatable)")
    parser.add_argument("--list", action="store_true", help="print each job's command, and run nothing")
    parser.add_argument("--out", type=Path, default=Path("build/nightly"), help="default: %(default)s")
    parser.add_argument(
        "--llama-cpp-source",
        type=Path,
        metavar="DIR",
        help="a checkout with build/bin/llama-server, to test too",
    )
    return parser.parse_args()


def stored_nights(out: Path) -> list[Path]:
    return sorted(out.glob("????-??-??"))


def night_to_run(out: Path) -> date:
    nights = stored_nights(out)
    if nights and not (nights[-1] / MERGED_RESULTS).exists():
        return date.fromisoformat(nights[-1].name)
    return date.today()


def check_command(job: Job, night: date, folder: Path, checkout: Path | None) -> list[str]:
    command = [COMMAND, "check", *job.models, *(f"--runtime={runtime}" for runtime in job.runtimes)]
    command += [f"--property={name}" for name in job.properties]
    command += [f"--effort={job.effort}", f"--seed={night:%Y%m%d}", f"--out={folder}"]
    if job.needs_llama_cpp_checkout:
        command += [f"--llama-cpp-source={checkout}", f"--llama-server={checkout}/build/bin/llama-server"]
    return command


def is_complete(folder: Path) -> bool:
    results = folder / "results.json"
    return results.exists() and not json.loads(results.read_bytes())["partial"]


def run_job(name: str, command: list[str], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with (log := folder.parent / f"{name}.log").open("wb") as file:
        status = subprocess.run(command, stdout=file, stderr=subprocess.STDOUT).returncode
    print(f"{name:28}{(time.monotonic() - started) / 60:6.1f} min   exit {status}   {log}", flush=True)


def merge_and_compare(folder: Path, names: list[str], is_whole_night: bool) -> int:
    site = folder / (MERGED_RESULTS.parent if is_whole_night else "selected-jobs")
    jobs = [job for name in names if (job := folder / "jobs" / name / "results.json").exists()]
    if not jobs:
        raise CannotJudge(f"No job wrote results. The logs are in {folder / 'jobs'}.")
    report = [COMMAND, "report", *map(str, jobs), f"--out={site}", "--check", f"--expect={len(names)}"]
    status = subprocess.run(report).returncode
    finished = [night for night in stored_nights(folder.parent) if (night / MERGED_RESULTS).exists()]
    if earlier := [night for night in finished if night < folder]:
        print(f"\nCompared with {earlier[-1].name}:", flush=True)
        subprocess.run([COMMAND, "diff", earlier[-1] / MERGED_RESULTS, site, "--common"])
    return status


def main() -> int:
    arguments = parse_arguments()
    night, checkout = arguments.date or night_to_run(arguments.out), arguments.llama_cpp_source
    jobs = macos_jobs(night) if sys.platform == "darwin" else linux_jobs(night)
    by_name = {job.name: job for job in jobs if checkout or not job.needs_llama_cpp_checkout}
    if unknown := [name for name in arguments.job if name not in by_name]:
        raise CannotJudge(f"There is no job {unknown[0]}. Tonight's jobs are {', '.join(by_name)}.")
    names, night_folder = list(dict.fromkeys(arguments.job or by_name)), arguments.out / night.isoformat()
    for name in names:
        command = check_command(by_name[name], night, folder := night_folder / "jobs" / name, checkout)
        if arguments.list:
            print(f"{name}: llm-conformance", *command[1:])
        elif is_complete(folder):
            print(f"{name:28}already done", flush=True)
        else:
            run_job(name, command, folder)
    return 0 if arguments.list else merge_and_compare(night_folder, names, not arguments.job)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CannotJudge as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to continue.", file=sys.stderr)
        sys.exit(130)
