"""Measures how many released bugs the ordinary search finds. docs/history.md has the method.

    python benchmarks/history.py [ID ...] [--seed N] [--out DIR]

Prints a Markdown table. Exits 1 if a bug is missed, and 2 if one could not be judged.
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


def search(bug: Json, out: Path, seed: int) -> None:
    """`check` on both releases, with no ledger and at the default effort."""
    model = bug["model"]
    if model.startswith("derived:"):
        getattr(history_models, model.removeprefix("derived:"))(out / "model")
        model = str(out / "model")
    command = [str(Path(sys.executable).with_name("llm-conformance")), "check", model, "--no-known"]
    command += [f"--runtime={bug['runtime']}=={bug[side]}" for side in ("bad", "good")]
    command += [f"--property={bug['property']}", f"--seed={seed}", f"--out={out}"]
    (out / "results.json").unlink(missing_ok=True)
    subprocess.run(command, stdout=subprocess.DEVNULL)


def is_of_its_kind(finding: Json, bug: Json) -> bool:
    return finding["status"] == "fail" and all(
        re.search(pattern, json.dumps(finding[field], ensure_ascii=False))
        for field, pattern in bug.get("finding", {}).items()
    )


def judge(bug: Json, results: list[Json]) -> tuple[str, str]:
    """The verdict, and the evidence for it."""
    found = {}
    for side in ("bad", "good"):
        cell = next((each for each in results if each["runtime_version"] == bug[side]), None)
        if cell is None or cell["status"] in ("error", "missing"):
            return NOT_JUDGED, next((each["reason"] for each in results if each["reason"]), "no result")
        if not cell["cases"]:
            return MISSED, f"{bug[side]} is unsupported: {cell['reason']}"
        found[side] = [finding for finding in cell["findings"] if is_of_its_kind(finding, bug)]
    if not found["bad"]:
        return MISSED, f"no such finding on {bug['bad']}"
    if found["good"]:
        return MISSED, f"{bug['good']} has such a finding too"
    return CAUGHT, f"`{json.dumps(found['bad'][0]['input'])[:60]}`"


def main() -> int:
    parser = argparse.ArgumentParser(description="Measure the catch rate on released bugs.")
    parser.add_argument("ids", nargs="*", metavar="ID", help="default: every bug of history.toml")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("build/history"), help="default: %(default)s")
    parser.add_argument("--rescore", action="store_true", help="judge the results in --out, with no search")
    arguments = parser.parse_args()
    if unknown := set(arguments.ids) - {bug["id"] for bug in BUGS}:
        parser.error(f"history.toml has no {', '.join(sorted(unknown))}")

    bugs = [bug for bug in BUGS if not arguments.ids or bug["id"] in arguments.ids]
    verdicts = {}
    print("| Bug | Bad | Good | Verdict | Evidence |\n|---|---|---|---|---|")
    for bug in bugs:
        out = arguments.out / bug["id"]
        if not arguments.rescore:
            search(bug, out, arguments.seed)
        file = out / "results.json"
        verdict, evidence = judge(bug, json.loads(file.read_bytes())["results"] if file.exists() else [])
        verdicts[bug["id"]] = verdict
        print(f"| {bug['id']} | {bug['bad']} | {bug['good']} | {verdict} | {evidence} |", flush=True)

    print()
    for label, designed_for in [("Known when the properties were written", True), ("Others", False)]:
        if group := [verdicts[bug["id"]] for bug in bugs if bug.get("designed_for", False) == designed_for]:
            print(f"{label}: {group.count(CAUGHT)} of {len(group)} caught.")
    return 2 if NOT_JUDGED in verdicts.values() else int(MISSED in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
