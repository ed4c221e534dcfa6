"""Prints docs/known-failures.md from the built-in ledger. A test keeps that page up to date."""

from itertools import groupby

from llm_conformance.harness.ledger import BUILT_IN, read_ledger


def page() -> str:
    lines = [
        "# Known failures",
        "",
        "The built-in [ledger](ledger.md). Each entry was confirmed on the runtime alone.",
        "This page is generated: `.venv/bin/python scripts/known_failures.py > docs/known-failures.md`.",
    ]
    entries = sorted(read_ledger(BUILT_IN), key=lambda entry: (entry.runtime, entry.property, entry.id))
    for runtime, own in groupby(entries, lambda entry: entry.runtime):
        lines += ["", f"## {runtime}", "", "| Entry | Releases | Property | Fault |", "|---|---|---|---|"]
        for entry in own:
            reason = entry.reason.replace("<", "&lt;").replace("|", "\\|").replace("_", "\\_")
            link = f" ([upstream]({entry.upstream}))" if entry.upstream else ""
            lines.append(f"| `{entry.id}` | `{entry.versions}` | `{entry.property}` | {reason}{link} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
