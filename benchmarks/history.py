"""Measures how many bugs in past runtime releases the default search finds. history.toml lists the bugs.

    python benchmarks/history.py [ID ...] [--seed N] [--out DIR]

Prints a Markdown table. Exits 1 if a bug is missed, and 2 if one could not be tested.
"""

import argparse
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

import history_models

Json = dict[str, Any]
BUGS: list[Json] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))["bug"]
CAUGHT, MISSED, NOT_JUDGED = "caught", "missed", "not judged"


def run_check(bug: Json, out: Path, seed: int) -> None:
    """Run `check` on the buggy and the fixed release, at default effort and ignoring known failures."""
    model = bug["model"]
    if model.startswith("derived:"):
        getattr(history_models, model.removeprefix("derived:"))(out / "model")
        model = str(out / "model")
    command = [str(Path(sys.executable).with_name("llm-conformance")), "check", model, "--no-known"]
    command += [f"--runtime={bug['runtime']}=={bug[release]}" for release in ("bad", "good")]
    command += [f"--property={bug['property']}", f"--seed={seed}", f"--out={out}"]
    (out / "results.json").unlink(missing_ok=True)
    subprocess.run(command, stdout=subprocess.DEVNULL)


def matches_bug(finding: Json, bug: Json) -> bool:
    return finding["status"] == "fail" and all(
        re.search(pattern, json.dumps(finding[field], ensure_ascii=False))
        for field, pattern in bug.get("finding", {}).items()
    )


def score_bug(bug: Json, results: list[Json]) -> tuple[str, str]:
    """Return the verdict, and the evidence for it."""
    matching = {}
    for release in ("bad", "good"):
        cell = next((result for result in results if result["runtime_version"] == bug[release]), None)
        if cell is None or cell["status"] in ("error", "missing"):
            return NOT_JUDGED, next((result["reason"] for result in results if result["reason"]), "no result")
        if not cell["cases"]:
            return MISSED, f"{bug[release]} is unsupported: {cell['reason']}"
        matching[release] = [finding for finding in cell["findings"] if matches_bug(finding, bug)]
    if not matching["bad"]:
        return MISSED, f"no matching finding on the buggy release {bug['bad']}"
    if matching["good"]:
        return MISSED, f"the fixed release {bug['good']} also has a matching finding"
    return CAUGHT, f"`{json.dumps(matching['bad'][0]['input'])[:60]}`"


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the catch rate on released bugs.")
    parser.add_argument("ids", nargs="*", metavar="ID", help="default: every bug of history.toml")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("build/history"), help="default: %(default)s")
    parser.add_argument(
        "--rescore", action="store_true", help="score the existing results in --out, without searching again"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.ids) - {bug["id"] for bug in BUGS}:
        parser.error(f"history.toml has no bug with the id {', '.join(sorted(unknown))}")

    bugs = [bug for bug in BUGS if not arguments.ids or bug["id"] in arguments.ids]
    verdicts = {}
    print("| Bug | Bad | Good | Verdict | Evidence |\n|---|---|---|---|---|")
    for bug in bugs:
        out = arguments.out / bug["id"]
        if not arguments.rescore:
            run_check(bug, out, arguments.seed)
        file = out / "results.json"
        verdict, evidence = score_bug(bug, json.loads(file.read_bytes())["results"] if file.exists() else [])
        verdicts[bug["id"]] = verdict
        print(f"| {bug['id']} | {bug['bad']} | {bug['good']} | {verdict} | {evidence} |", flush=True)

    print()
    for label, designed_for in [("Known when the properties were written", True), ("Others", False)]:
        if group := [verdicts[bug["id"]] for bug in bugs if bug.get("designed_for", False) == designed_for]:
            print(f"{label}: {group.count(CAUGHT)} of {len(group)} caught.")
    if NOT_JUDGED in verdicts.values():
        return 2
    return 1 if MISSED in verdicts.values() else 0


if __name__ == "__main__":
    sys.exit(main())
