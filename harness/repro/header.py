"""The start of every repro.py: a docstring that states the fault, and the pinned dependencies."""

import re
import textwrap
from collections.abc import Sequence

from llm_conformance.harness.repro import pins
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.literals import LINE_WIDTH
from llm_conformance.reports.text import first_sentence


def script_header(
    case: ReproCase, summary: str, usage: str, packages: Sequence[str], extra_requirements: Sequence[str] = ()
) -> tuple[str, dict[str, str]]:
    """Returns the header and the pinned versions. `packages` are those that the script imports."""
    declared = [*case.runtime.adapter.requirements, *case.failure.claim.pipeline.loaded.load.requirements]
    versions = pins.installed_package_versions(case.runtime, [*declared, *packages, *extra_requirements])
    dependencies = pins.pep723_header(case.runtime, versions, list(extra_requirements)).rstrip("\n")
    return f"{_docstring(_title(case) + summary, usage)}\n{dependencies}", versions


def _docstring(summary: str, usage: str) -> str:
    """The script's docstring, whose first line states the fault."""
    first = first_sentence(summary)
    rest = summary.removeprefix(first).lstrip()
    lines = [*textwrap.wrap(first, 2 * LINE_WIDTH), "", *textwrap.wrap(rest, LINE_WIDTH - 5)]
    lines.append(f"`python {usage}` exits 1 while the bug is present, and 0 once it is fixed.")
    # The summary contains untrusted text from the model, which must not be able to close the string.
    escaped = "\n".join(line.encode("unicode_escape").decode() for line in lines)
    return '"""' + re.sub('(?<=")"|^"', r'\\"', escaped) + '\n"""'


def _title(case: ReproCase) -> str:
    adapter = case.runtime.adapter
    return f"{adapter.name} {case.runtime.version}: " if adapter.module or adapter.program else ""
