"""Writes a run into its output folder."""

import json
from dataclasses import asdict
from pathlib import Path

from llm_conformance.reports.results import Run


def save(run: Run, out: Path) -> None:
    """Write results.json. A run calls this before its first cell, and then every few seconds."""
    out.mkdir(parents=True, exist_ok=True)
    (out / "results.json").write_text(json.dumps({"format": 1, **asdict(run)}, indent=1))


def publish(run: Run, out: Path) -> None:
    """Write all that a finished or interrupted run leaves behind."""
    save(run, out)
