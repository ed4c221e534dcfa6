"""Writes a run into its output folder."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from llm_conformance.reports import junit, markdown
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import FILE_FORMAT_VERSION, to_json, write_atomically
from llm_conformance.reports.merge import RESULTS_FILENAME
from llm_conformance.reports.page import page
from llm_conformance.reports.results import Run

HTML_REPORT_FILENAME = "report.html"
# How each of our files begins. A file of the same name that begins differently is not ours.
REPORT_FILE_HEADER_PATTERNS = {
    RESULTS_FILENAME: rf'\{{\s*"format":\s*{FILE_FORMAT_VERSION},\s*"(partial|results)"',
    HTML_REPORT_FILENAME: r'<!doctype html>\s*<html lang="en" data-generator="llm-conformance">',
    "summary.md": rf"{markdown.MARKDOWN_TITLE}\n\n(\d+ \w+|no results)[^\n]* cases\.",
    "junit.xml": rf'<\?xml[^>]*>\s*<testsuites name="{junit.JUNIT_ROOT_SUITE_NAME}"',
}


def check_output_folder(out: Path) -> None:
    """Raises UsageError unless a run can write here without replacing a file that is not ours."""
    with _write_errors_as_usage_errors(out):
        for name, beginning in REPORT_FILE_HEADER_PATTERNS.items():
            if (out / name).exists():
                with (out / name).open(encoding="utf-8", errors="replace") as stream:
                    start = stream.read(400)
                if start and not re.match(beginning, start):
                    raise UsageError(
                        f"{out / name} was not written by this release of llm-conformance, and would be "
                        "overwritten. Move it, or give another --out."
                    )
        tempfile.TemporaryFile(dir=next(folder for folder in [out, *out.parents] if folder.exists())).close()


def save_results_json(run: Run, out: Path) -> None:
    """Write results.json. A run calls this as it begins, and then every few seconds."""
    check_output_folder(out)
    with _write_errors_as_usage_errors(out):
        # `partial` comes first, where a person who opens the file sees it.
        content = {"format": FILE_FORMAT_VERSION, "partial": run.partial, **asdict(run)}
        write_atomically(out / RESULTS_FILENAME, to_json(content), durable=True)
        if run.partial:  # if this run is killed, the previous reports must not be mistaken for its own
            for name in REPORT_FILE_HEADER_PATTERNS.keys() - {RESULTS_FILENAME}:
                (out / name).unlink(missing_ok=True)


def write_all_reports(run: Run, out: Path) -> None:
    """Write all that a finished or interrupted run leaves behind."""
    save_results_json(run, out)
    with _write_errors_as_usage_errors(out):
        write_atomically(out / HTML_REPORT_FILENAME, page(run, out).encode())
        write_atomically(out / "summary.md", markdown.render_markdown(run).encode())
        write_atomically(out / "junit.xml", junit.render_junit_xml(run))


@contextmanager
def _write_errors_as_usage_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror or error}.") from error
