"""Writes repro.py, which loads the model, makes the failing calls, and compares the result."""

import ast
import inspect
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy

from llm_conformance.harness.claim import equals_expected
from llm_conformance.harness.repro import imports, make_model
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.code import SourceCode, names_defined
from llm_conformance.harness.repro.draft import ScriptDraft
from llm_conformance.harness.repro.folding import remove_unsupported_guards
from llm_conformance.harness.repro.header import script_header
from llm_conformance.harness.repro.inlining import inline_calls, reachable_definitions
from llm_conformance.harness.repro.literals import LINE_WIDTH, literal
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.workers.handles import PipelineStep
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.reports.redaction import anonymized_path_name
from llm_conformance.reports.text import escape_unprintable

FILE_NAME = "repro.py"
SERVED_MODEL_VARIABLE = "LLM_CONFORMANCE_SERVED_MODEL"
MAX_PRINTED_LENGTH = 500
MAIN_MARKER = "# The script begins here.\n"  # separates the definitions from the main code until layout
MAX_INLINE_LOAD_LINES = 12  # longer loading code goes into its own file
CHILD_EXIT_MESSAGE = "the process ended with status"
# Runs before the runtime is imported, because a process that has threads cannot fork safely.
FORK_PRELUDE = f"""\
if os.fork():  # The bug kills the process, so the rest runs in a child process.
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print("{CHILD_EXIT_MESSAGE}", status)
    sys.exit(1 if status else 0)"""
ESCAPED_TRACEBACK = """\
except BaseException:  # Escape the control characters in the message before printing it.
    sys.exit("\\n".join(line.encode("unicode_escape").decode() for line in {}.format_exc().split("\\n")))"""


@dataclass(frozen=True)
class Script:
    files: dict[str, bytes]  # repro.py and its data
    versions: dict[str, str]
    reads_bundled_model: bool = True  # false if it builds its own model from a config


def pipelines_of(case: ReproCase) -> list[Pipeline]:
    """The pipeline under test, and the oracle's if the script has to run that too.

    Another runtime's output is written into the script as a value, and an exception needs no oracle.
    """
    claim, oracle = case.failure.claim, case.failure.claim.expected
    if isinstance(oracle, Pipeline) and oracle.loaded.runtime is case.runtime and not case.failure.raised:
        return [claim.pipeline, oracle]
    return [claim.pipeline]


def asset_origins_of(case: ReproCase) -> AssetOrigins:
    arguments: list[Any] = []
    for pipeline in pipelines_of(case):
        arguments += pipeline.loaded.load.arguments.values()
        arguments += [value for step in pipeline.steps for value in step.options.values()]
    return AssetOrigins(arguments)


def program_variable(case: ReproCase) -> str:
    """The environment variable that names the runtime's program, such as LLAMA_SERVER."""
    return re.sub(r"\W", "_", case.runtime.adapter.program).upper()


def served_model_path(case: ReproCase) -> str | None:
    """The local path that an external server uses as its model's name, if it does.

    Scripts must not contain that path, so they read it from an environment variable.
    """
    values = case.failure.claim.pipeline.loaded.load.arguments.values() if case.runtime.adapter.url else []
    return next(
        (value for value in values if isinstance(value, str) and anonymized_path_name(value) != value), None
    )


def timeout_of(case: ReproCase) -> float:
    return case.failure.claim.pipeline.seconds or case.runtime.options.timeout


def repro_script(case: ReproCase, origins: AssetOrigins, summary: str) -> Script:
    writer, prelude = _ScriptWriter(case, origins), _prelude(case, origins)
    source = imports.hoist_imports(writer.source())
    top, main = source.split(MAIN_MARKER)
    standard, others, definitions = imports.split_imports(remove_unsupported_guards(top), used_by=main)
    import_lines = "".join(f"{line}\n" for line in standard + others)
    definitions, main, helper_source = writer.lay_out(definitions, main)

    head, versions = script_header(
        case, summary, origins.usage, list(imports.imported_packages(source)), writer.draft.extra_requirements
    )
    body, files = "\n\n".join(filter(None, [definitions, main])), {}
    if helper_source:
        module, purpose = (
            ("server", "Starts the server and sends requests to it")
            if _is_server(case)
            else ("load_model", "Loads the model")
        )
        files[f"{module}.py"] = _assemble_file(
            f'"""{purpose}, for {FILE_NAME}."""', import_lines, "", helper_source
        )
        names = [name for node in ast.parse(helper_source).body for name in names_defined(node)]
        import_lines += f"from {module} import {', '.join(names)}\n"
    files[FILE_NAME] = _assemble_file(head, "import os\nimport sys\n" + import_lines, prelude, body)
    return Script(files | writer.draft.data, versions)


def _assemble_file(head: str, import_lines: str, prelude: str, body: str) -> bytes:
    """Keeps only the imports that the file uses. The prelude goes before the third-party imports."""
    standard, others, _ = imports.split_imports(import_lines, used_by=f"{prelude}\n{body}")
    sections = [head, "\n".join(standard), prelude, "\n".join(others)]
    gap = "\n" if body.startswith(("def ", "class ", "@")) else ""
    return "\n\n".join([*filter(None, sections), gap + body.lstrip("\n")]).encode()


def _prelude(case: ReproCase, origins: AssetOrigins) -> str:
    adapter = case.runtime.adapter
    lines = [f"os.environ[{literal(name)}] = {literal(value)}" for name, value in adapter.environ.items()]
    if origins.required:
        usage = f'print("usage: python {origins.usage}", file=sys.stderr)'
        lines += _indented_block(f"if len(sys.argv) <= {len(origins.required)}:", [usage, "sys.exit(2)"])
    if case.failure.kind == "crash" and not _is_server(case):
        lines.append(FORK_PRELUDE)
    return "\n".join(lines)


def _is_server(case: ReproCase) -> bool:
    return bool(case.runtime.adapter.program) or case.failure.claim.pipeline.loaded.kind.is_server


class _ScriptWriter:
    def __init__(self, case: ReproCase, origins: AssetOrigins) -> None:
        self.case = case
        self.failure = case.failure
        self.draft = ScriptDraft(origins, weights=case.runtime.options.real_weights)
        if program := case.runtime.environment.program:
            name = literal(case.runtime.adapter.program)
            self.draft.env_expressions[program] = f'os.environ.get("{program_variable(case)}", {name})'
        if (url := case.runtime.adapter.url) and (key := os.environ.get(url.key_variable)):
            self.draft.env_expressions[key] = f"os.environ[{literal(url.key_variable)}]"
        if path := served_model_path(case):
            self.draft.env_expressions[path] = (
                f'os.environ.get("{SERVED_MODEL_VARIABLE}", {literal(Path(path).name)})'
            )

    def source(self) -> str:
        tested, *oracles = pipelines = pipelines_of(self.case)
        for pipeline in pipelines:  # functions are added first, so that they keep their names
            for function in [pipeline.loaded.load.function, *pipeline.functions]:
                self.draft.namespace.add_function(function)
        self.draft.setup.append(MAIN_MARKER.rstrip())
        if self.draft.origins.built_by_script:
            self.draft.setup.append(make_model.BUILD_STEP)
        if not tested.steps:
            load = self._with_load(tested.loaded, self.draft.new_variable(tested.loaded.kind.name), ["pass"])
            return self.draft.source(
                ["", *self._with_failure_handling(load), 'print("Loaded without error.")']
            )

        values: list[str] = []
        input_variables: dict[str, str] = {}  # by repr, since the pipelines may prepare the input differently
        for pipeline in pipelines:
            if repr(input := pipeline.prepare_input(self.failure.input)) not in input_variables:
                input_variables[repr(input)] = name = self.draft.new_variable(_input_name(pipeline.steps[0]))
                values.append(self.draft.assign(name, input) + self._token_comment(input))
        if not oracles and self._compares_values():
            expected = self.failure.expected
            values.append(self.draft.assign("expected", expected) + self._token_comment(expected))
        names = {
            loaded: self.draft.new_variable(_loaded_name(loaded, pipelines))
            for loaded in _loaded_objects(pipelines)
        }
        lines: list[str] = []
        for oracle in oracles:
            lines += self._call_lines(oracle, names, input_variables, "expected")
        lines += self._with_failure_handling(list(self._call_lines(tested, names, input_variables, "actual")))
        for loaded in reversed(names):
            lines = self._with_load(loaded, names[loaded], lines)
        return self.draft.source([*values, "", *lines, *self._final_lines()])

    def lay_out(self, definitions: str, main: str) -> tuple[str, str, str]:
        """Returns the definitions for repro.py, its main code, and the definitions for a helper module."""
        pipelines, script_name = pipelines_of(self.case), self.draft.namespace.add_function
        loads = [script_name(pipeline.loaded.load.function) for pipeline in pipelines]
        if _is_server(self.case):
            steps = [script_name(function) for pipeline in pipelines for function in pipeline.functions]
            definitions, main = inline_calls(definitions, main, lambda name: name in steps)
            return "", main, definitions
        helper_source = reachable_definitions(definitions, loads)
        if helper_source.count("\n") <= MAX_INLINE_LOAD_LINES or not pipelines[0].loaded.kind.runs_model:
            helper_source = ""
        moved = {name for node in ast.parse(helper_source).body for name in names_defined(node)}
        definitions, main = inline_calls(definitions, main, lambda name: name not in moved)
        code = SourceCode(definitions)
        kept = [node for node in code.tree.body if moved.isdisjoint(names_defined(node))]
        return "\n\n".join(code.text_between(*code.line_span(node)) for node in kept), main, helper_source

    def _compares_values(self) -> bool:
        """If the fault is an exception, the script compares values only if the expected one is short."""
        claim, expected = self.failure.claim, self.failure.expected
        short = claim.relation is equals_expected and not _has_arrays(expected) and len(ascii(expected)) < 200
        return short or not self.failure.raised

    def _final_lines(self) -> list[str]:
        if not self._compares_values():
            return [f'print("actual:", ascii(actual)[:{MAX_PRINTED_LENGTH}])']
        if (relation := self.failure.claim.relation) is equals_expected:
            return [*self._print_lines(), "sys.exit(0 if actual == expected else 1)"]
        holds = self.draft.new_variable("holds")
        comparison = f"{holds} = {self.draft.call(relation, ['actual', 'expected'], {})}"
        return [*self._print_lines(), comparison, f"sys.exit(0 if {holds} else 1)"]

    def _with_load(self, loaded: Loaded, name: str, lines: list[str]) -> list[str]:
        load = loaded.load
        call = self.draft.call(load.function, [], load.arguments)
        if hasattr(load.function, "__wrapped__"):
            return _indented_block(f"with {call} as {name}:", lines)
        return [f"{name} = {call}", *[line for line in lines if line != "pass"]]

    def _call_lines(
        self, pipeline: Pipeline, names: dict[Loaded, str], input_variables: dict[str, str], result: str
    ) -> Iterator[str]:
        value = input_variables[repr(pipeline.prepare_input(self.failure.input))]
        for step, following in zip(pipeline.steps, [*pipeline.steps[1:], None], strict=True):
            target = self.draft.new_variable(_input_name(following)) if following else result
            loaded = [names[pipeline.loaded]] if step.takes_loaded_object else []
            yield f"{target} = {self.draft.call(step.function, [*loaded, value], step.options)}"
            value = target

    def _with_failure_handling(self, lines: list[str]) -> list[str]:
        """Adds a timeout for a hang, or escaping for an exception whose message has control characters."""
        raised, seconds = self.failure.raised, f"{timeout_of(self.case):g}"
        if raised and raised.type == "hang" and _is_server(self.case):
            return [f"socket.setdefaulttimeout({seconds})", *lines]
        if raised and raised.type == "hang":
            return [f"faulthandler.dump_traceback_later({seconds}, exit=True)  # exits 1 on a hang", *lines]
        if (
            raised
            and raised.type not in raised.CRASH_AND_HANG_TYPES
            and escape_unprintable(str(raised)) != str(raised)
        ):
            traceback = self.draft.namespace.add_import("import traceback", "traceback")
            return [*_indented_block("try:", lines), ESCAPED_TRACEBACK.format(traceback)]
        return lines

    def _print_lines(self) -> list[str]:
        expected, actual = self.failure.expected, self.failure.actual
        if printed := self.failure.claim.printed:
            return [f"print({self.draft.call(printed, ['actual', 'expected'], {})})"]
        if not _has_arrays(expected):
            if max(len(ascii(expected)), len(ascii(actual))) <= MAX_PRINTED_LENGTH:
                return ['print("expected:", ascii(expected))', 'print("actual:  ", ascii(actual))']
            # Nested logits, whose text differs at once through rounding.
            if re.search(r"\d\.\d{8}", ascii(expected)):
                reprlib_name = self.draft.namespace.add_import("import reprlib", "reprlib")
                return [
                    f'print("expected:", {reprlib_name}.repr(expected))',
                    f'print("actual:  ", {reprlib_name}.repr(actual))',
                ]
            first = "[0]" if isinstance(expected, list) and expected and isinstance(actual, str) else ""
            return [
                f"shown = [ascii(expected{first}), ascii(actual)]",
                "start = max(len(os.path.commonprefix(shown)) - 60, 0)  # just before the first difference",
                'print("expected:", shown[0][start : start + 200])',
                'print("actual:  ", shown[1][start : start + 200])',
            ]
        if _are_matching_logit_lists(expected, actual):
            lines = [
                'print("expected:", expected_row[-1, :3], "actual:", actual_row[-1, :3])',
                'print("largest difference at each position:", abs(actual_row - expected_row).max(-1))',
            ]
            return _indented_block("for actual_row, expected_row in zip(actual, expected):", lines)
        numpy_name = self.draft.namespace.add_import("import numpy as np", "np")
        return [
            f"{numpy_name}.set_printoptions(precision=3, threshold=8, edgeitems=2, suppress=True)",
            'print("expected:", expected, "actual:", actual, sep="\\n")',
        ]

    def _token_comment(self, value: Any) -> str:
        """A comment with the text of each token id in the value, if that fits on the line."""
        ids, pieces = value if isinstance(value, list) else [value], self.case.finding.pieces
        if not ids or not all(type(id) is int and str(id) in pieces for id in ids):
            return ""
        comment = "  # " + " ".join(literal(pieces[str(id)]) for id in ids)
        return comment if len(comment) + len(str(ids)) < LINE_WIDTH - 12 else ""


def _indented_block(opening: str, lines: list[str]) -> list[str]:
    return [opening, *[textwrap.indent(line, "    ") for line in lines]]


def _parameter_name(step: PipelineStep, index: int) -> str:
    return list(inspect.signature(step.function).parameters)[index]


def _input_name(step: PipelineStep) -> str:
    """The name of the parameter through which the step receives its input."""
    return _parameter_name(step, 1 if step.takes_loaded_object else 0)


def _loaded_objects(pipelines: list[Pipeline]) -> list[Loaded]:
    return list(dict.fromkeys(pipeline.loaded for pipeline in pipelines))


def _loaded_name(loaded: Loaded, pipelines: list[Pipeline]) -> str:
    """The parameter name that the operations use for the loaded object."""
    steps = [step for pipeline in pipelines if pipeline.loaded is loaded for step in pipeline.steps]
    names = [_parameter_name(step, 0) for step in steps if hasattr(step.function, "operation")]
    return names[0] if names else loaded.kind.name


def _has_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, numpy.ndarray)


def _are_matching_logit_lists(expected: Any, actual: Any) -> bool:
    """Whether both are lists of matrices, with equal shapes at equal positions."""
    return (
        isinstance(expected, list)
        and isinstance(actual, list)
        and all(isinstance(matrix, numpy.ndarray) and matrix.ndim == 2 for matrix in expected + actual)
        and all(
            actual_matrix.shape == expected_matrix.shape
            for actual_matrix, expected_matrix in zip(actual, expected, strict=False)
        )
    )
