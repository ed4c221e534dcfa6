"""Prints the median and the longest repro script in each group of findings.

    python benchmarks/repro_lengths.py reports/latest

A script's length counts every .py and .sh file of its bundle, except the one that builds a model.
A fault that several cells show counts once, and not for a gateway that only passes it on.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path

from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.repro import make_model
from llm_conformance.reports.merge import find_repro_folder, read_result_files

MODEL_PROPERTIES = ("cache.", "generate.", "pad.batch", "agreement.logits", "weights.input_only_ids")


def group_of(property: str, bundle: Path) -> str:
    if property.startswith(("serve.", "tools.parse")) or (bundle / "request.sh").exists():
        return "servers"
    return "caches and generation" if property.startswith(MODEL_PROPERTIES) else "other"


def script_length(bundle: Path) -> int:
    scripts = [*bundle.glob("*.py"), *bundle.glob("*.sh")]
    return sum(len(file.read_bytes().splitlines()) for file in scripts if file.name != make_model.FILE_NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="output folders of runs")
    lengths: dict[str, dict[str, int]] = defaultdict(dict)
    runs = read_result_files(parser.parse_args().results)
    gateways = {name for name, module in installed_adapters().items() if module.ADAPTER.backend}
    cells = [(file, cell) for file, run in runs.items() for cell in run.results]
    for file, cell in sorted(cells, key=lambda pair: pair[1].runtime in gateways):
        for finding in cell.findings:
            if bundle := find_repro_folder(file.parent, finding.repro):
                fault = finding.known["id"] if finding.known else bundle.name
                lengths[group_of(cell.property, bundle)].setdefault(fault, script_length(bundle))
    for group, by_fault in sorted(lengths.items()):
        longest = max(by_fault, key=by_fault.__getitem__)
        median = statistics.median(by_fault.values())
        print(f"{group}: {len(by_fault)} scripts, median {median:g} lines")
        print(f"  the longest has {by_fault[longest]}: {longest}")


if __name__ == "__main__":
    main()
