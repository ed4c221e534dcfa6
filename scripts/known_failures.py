"""Prints docs/known-failures.md from the built-in ledger. A test keeps that page up to date."""

from itertools import groupby

from llm_conformance.harness.ledger import BUILT_IN, read_ledger

HEADER = "| Entry | Releases | Property | Stance | Fault |"


def page() -> str:
    lines = [
        "# Known failures",
        "",
        "The built-in [ledger](ledger.md). Each entry was confirmed on the runtime alone.",
        "Stance is what upstream takes it for, model-labelled from upstream's docs and source.",
        "This page is generated: `.venv/bin/python scripts/known_failures.py > docs/known-failures.md`.",
    ]
    entries = sorted(read_ledger(BUILT_IN), key=lambda entry: (entry.runtime, entry.property, entry.id))
    for runtime, own in groupby(entries, lambda entry: entry.runtime):
        lines += ["", f"## {runtime}", "", HEADER, "|---" * 5 + "|"]
        for entry in {(each.id, each.reason): each for each in own}.values():
            reason = entry.reason.replace("<", "&lt;").replace("|", "\\|").replace("_", "\\_")
            link = f" ([upstream]({entry.upstream}))" if entry.upstream else ""
            names = " | ".join(f"`{name}`" for name in (entry.id, entry.versions, entry.property))
            lines.append(f"| {names} | {entry.stance} | {reason}{link} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
