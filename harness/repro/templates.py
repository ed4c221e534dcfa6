"""Writes repro.py from one of the adapter's script templates, if one fits the case and shows the fault."""

import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.protocol import FailedCase, functions_marked_with
from llm_conformance.harness.repro import in_worker
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.header import script_header
from llm_conformance.harness.repro.literals import LINE_WIDTH, literal
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.repro.script import FILE_NAME, Script
from llm_conformance.harness.repro.trial_run import ScriptRun
from llm_conformance.harness.workers.pipeline import Pipeline

MODEL_FOLDER = 'Path(__file__).parent / "model"'
PLAIN_WORD = re.compile(r"[\w-]*", re.ASCII)
IMPORT = re.compile(r"(?:import|from) (\w+)")
LONG_CALL = re.compile(r"(\w[\w .=]*\()([^#]*)(\)[^)#\"]*)")  # not indented, and without a comment
UP_TO_COMMA = re.compile(r'(?:"(?:\\.|[^"\\])*"|[^,"])+,?')  # a comma inside a string does not count
PRINTED_VALUE = re.compile(r"^(?:expected|actual): *(.*)", re.MULTILINE)


def script_from_template(case: ReproCase, origins: AssetOrigins, summary: str) -> Script | None:
    try:
        source = _best_source(case, origins) if _is_simple(case, origins) else None
    except (CannotJudge, Unsupported, LookupError):  # a call in the worker failed, or an output is incomplete
        return None
    if source is None:
        return None
    packages = [name for name in _imported_packages(source) if name not in sys.stdlib_module_names]
    header, versions = script_header(case, summary, origins.usage, packages)
    return Script({FILE_NAME: f"{header}\n\n{source}".encode("ascii")}, versions, MODEL_FOLDER in source)


def _is_simple(case: ReproCase, origins: AssetOrigins) -> bool:
    """Whether the case has none of the features that only the generic writer handles."""
    failure, options = case.failure, case.runtime.options
    raised, pipeline = failure.raised, failure.claim.pipeline
    # A script is given the runtime's checkout as its first argument.
    models = [asset for asset in origins.all_assets if asset.path not in options.checkouts.values()]
    return (
        bool(pipeline.steps)
        and (options.device, options.dtype) == ("cpu", "float32")
        and models == origins.bundled[:1]
        and not (
            raised and (raised.type in Raised.CRASH_AND_HANG_TYPES or _has_control_characters(raised.message))
        )
        and _has_only_plain_words(pipeline.prepare_input(failure.input))
    )


def _has_control_characters(message: str) -> bool:
    return not message.replace("\n", "").isprintable()


def _has_only_plain_words(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_only_plain_words([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(_has_only_plain_words, value))
    return PLAIN_WORD.fullmatch(value) is not None if isinstance(value, str) else True


def _best_source(case: ReproCase, origins: AssetOrigins) -> str | None:
    first_step = case.failure.claim.pipeline.steps[0]
    for function in functions_marked_with(case.runtime.module, "template_for"):
        template = function.template_for
        if first_step.function in template.operations and case.failure.claim.label in template.claims:
            sources = map(assemble, function(failed_case(case)))
            return _most_convincing(sources, case, origins) if template.try_in_worker else next(sources, None)
    return None


def failed_case(case: ReproCase) -> FailedCase:
    failure, claim = case.failure, case.failure.claim
    pipeline, oracle = claim.pipeline, claim.expected
    limits = failure.expected if isinstance(failure.expected, dict) else {}
    return FailedCase(
        operation=pipeline.steps[0].function,
        claim=claim.label,
        input=pipeline.prepare_input(failure.input),
        options=pipeline.steps[0].options,
        oracle_options=oracle.steps[0].options if isinstance(oracle, Pipeline) else {},
        raised=failure.raised is not None,
        expected=failure.expected,
        actual=failure.actual,
        reported=failure.reported_values[1],
        tolerance=getattr(claim.relation, "keywords", limits).get("tolerance"),
        load=pipeline.loaded.load,
        folder=MODEL_FOLDER,
        literal=literal,
        call=case.runtime.call,
    )


def _most_convincing(sources: Iterable[str], case: ReproCase, origins: AssetOrigins) -> str | None:
    """The first script whose printed values differ, such as its tokens, or else the first that fails."""
    first_failing, raised = None, case.failure.raised
    for source in sources:
        run = _run_in_worker(source, case, origins)
        if run.reproduces(raised):
            if raised or len(set(PRINTED_VALUE.findall(run.output))) > 1:
                return source
            first_failing = first_failing or source
    return first_failing


def _run_in_worker(source: str, case: ReproCase, origins: AssetOrigins) -> ScriptRun:
    with tempfile.TemporaryDirectory() as folder:
        for asset in origins.bundled:
            Path(folder, origins.folder(asset)).symlink_to(asset.path)
        Path(folder, FILE_NAME).write_text(source)
        return ScriptRun(*case.runtime.call(in_worker.run_file, path=str(Path(folder, FILE_NAME))))


def assemble(lines: list[str]) -> str:
    """The script without its header: sorted imports, and then the other lines, wrapped."""
    names_by_statement: dict[str, set[str]] = {}
    for line in filter(IMPORT.match, lines):
        statement, _, names = line.partition(" import ")
        names_by_statement.setdefault(statement, set()).update(filter(None, names.split(", ")))
    imports = [
        f"{statement} import {', '.join(sorted(names))}" if names else statement
        for statement, names in names_by_statement.items()
    ]
    imports.sort(key=lambda line: (line.startswith("from"), line))
    standard = [line for line in imports if _imported_packages(line)[0] in sys.stdlib_module_names]
    others = [line for line in imports if line not in standard]
    code = [_wrapped(line) for line in lines if not IMPORT.match(line)]
    return "\n\n".join("\n".join(section) for section in (standard, others, code) if section) + "\n"


def _imported_packages(source: str) -> list[str]:
    return [found[1] for line in source.splitlines() if (found := IMPORT.match(line))]


def _wrapped(line: str) -> str:
    """Spreads the arguments of a long call over several lines."""
    if len(line) <= LINE_WIDTH or not (parts := LONG_CALL.fullmatch(line)):
        return line
    start, arguments, end = parts.groups()
    rows = [""]
    for piece in UP_TO_COMMA.findall(arguments):
        if rows[-1] and len(rows[-1] + piece) > LINE_WIDTH - 4:
            rows.append("")
        rows[-1] += piece
    return "\n".join([start, *(f"    {row.strip()}" for row in rows), end])
