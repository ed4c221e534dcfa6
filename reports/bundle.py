"""Writes the repro bundle of a finding."""

from pathlib import Path

from llm_conformance.harness.case import Case


def write_bundle(case: Case, out: Path) -> str | None:
    """Return the bundle's folder, relative to `out`."""
    return None
