"""What users stored with a release opens whole. The files in format_1/ are never edited."""

import json
from dataclasses import asdict

from support import TESTS, command

from llm_conformance.harness.ledger import read_ledger
from llm_conformance.reports.merge import read_runs

FORMAT_1 = TESTS / "format_1"


def holds_all_of(new, old):
    if isinstance(old, dict):
        return all(key in new and holds_all_of(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds_all_of, new, old))
    return new == old


def test_results():
    [run] = read_runs([FORMAT_1 / "results.json"]).values()
    assert holds_all_of({"format": 1, **asdict(run)}, json.loads((FORMAT_1 / "results.json").read_bytes()))


def test_a_case():
    done = command("replay", FORMAT_1 / "case.json")
    assert (done.returncode, "still failing" in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_ledger():
    assert [entry.id for entry in read_ledger([FORMAT_1 / "known.toml"])] == list(map(str, range(11)))
