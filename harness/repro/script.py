"""Writes repro.py: load, make the pipeline's calls on the input, and hold the result."""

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

from llm_conformance.harness.claim import same
from llm_conformance.harness.repro import imports, make_model, pins
from llm_conformance.harness.repro.case import Case
from llm_conformance.harness.repro.code import Code, defined
from llm_conformance.harness.repro.draft import Draft
from llm_conformance.harness.repro.folding import without_guards
from llm_conformance.harness.repro.inlining import inlined, needed
from llm_conformance.harness.repro.literals import WIDTH, literal
from llm_conformance.harness.repro.origins import Origins
from llm_conformance.harness.workers.handles import Step
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.reports.merge import MADE
from llm_conformance.reports.redaction import public_name
from llm_conformance.reports.text import first_sentence, printable

NAME = "repro.py"
SERVED_MODEL = "LLM_CONFORMANCE_SERVED_MODEL"
LONGEST_PRINTED = 500
MAIN = "# The script begins here.\n"  # parts the definitions from the rest, until both are laid out
LONGEST_LOAD = 12  # lines, above which it goes into a file of its own
ENDED = "the process ended with status"
# Before any import of the runtime, since a process that has threads cannot safely fork.
SURVIVE_CRASH = f"""\
if os.fork():  # The bug kills the process, so a child runs the rest.
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print("{ENDED}", status)
    sys.exit(1 if status else 0)"""
ESCAPED_TRACEBACK = """\
except BaseException:  # The message holds control characters, which must not reach the terminal.
    sys.exit("\\n".join(line.encode("unicode_escape").decode() for line in {}.format_exc().split("\\n")))"""


@dataclass(frozen=True)
class Script:
    files: dict[str, bytes]  # repro.py and its data
    versions: dict[str, str]


def pipelines_of(case: Case) -> list[Pipeline]:
    """Those that the script runs. What another runtime gave is written down as a value."""
    claim = case.failure.claim
    live = isinstance(claim.expected, Pipeline) and claim.expected.loaded.runtime is case.runtime
    live = live and not case.failure.raised  # which needs no oracle
    return [claim.pipeline, claim.expected] if live else [claim.pipeline]  # type: ignore[list-item]


def origins_of(case: Case) -> Origins:
    options = [
        each for r in pipelines_of(case) for each in [r.loaded.load.arguments, *[s.options for s in r.steps]]
    ]
    return Origins(value for each in options for value in each.values())


def program_variable(case: Case) -> str:
    """The environment variable that names the runtime's program, such as LLAMA_SERVER."""
    return re.sub(r"\W", "_", case.runtime.adapter.program).upper()


def served_path(case: Case) -> str | None:
    """Someone else's server may know its model by a path of the user's. Scripts read it from SERVED_MODEL."""
    values = case.failure.claim.pipeline.loaded.load.arguments.values() if case.runtime.adapter.url else []
    return next((each for each in values if isinstance(each, str) and public_name(each) != each), None)


def patience(case: Case) -> float:
    return case.failure.claim.pipeline.seconds or case.runtime.options.timeout


def repro_script(case: Case, origins: Origins, summary: str) -> Script:
    writer, prelude = _Writer(case, origins), _prelude(case, origins)
    source = imports.hoist_imports(writer.source())
    top, main = source.split(MAIN)
    standard, others, definitions = imports.split_imports(without_guards(top), used_by=main)
    heads = "".join(f"{line}\n" for line in standard + others)
    definitions, main, apart = writer.laid_out(definitions, main)

    own = [*case.runtime.adapter.requirements, *case.failure.claim.pipeline.loaded.load.requirements]
    versions = pins.versions(case.runtime, [*own, *imports.imported_packages(source), *writer.draft.needs])
    head = _docstring(_title(case) + summary, origins.usage) + "\n"
    head += pins.header(case.runtime, versions, writer.draft.needs).rstrip("\n")
    body, files = "\n\n".join(filter(None, [definitions, main])), {}
    if apart:
        module, purpose = (
            ("server", "Starts the server, and talks to it")
            if _is_server(case)
            else ("load_model", "Loads the model")
        )
        files[f"{module}.py"] = _file(f'"""{purpose}, for {NAME}."""', heads, "", apart)
        names = [name for node in ast.parse(apart).body for name in defined(node)]
        heads += f"from {module} import {', '.join(names)}\n"
    files[NAME] = _file(head, "import os\nimport sys\n" + heads, prelude, body)
    return Script(files | writer.draft.data, versions)


def _file(head: str, heads: str, prelude: str, body: str) -> bytes:
    """Of the imports in `heads`, it gets those that it uses. The prelude precedes the runtime's."""
    standard, others, _ = imports.split_imports(heads, used_by=f"{prelude}\n{body}")
    sections = [head, "\n".join(standard), prelude, "\n".join(others)]
    gap = "\n" * body.startswith(("def ", "class ", "@"))
    return "\n\n".join([*filter(None, sections), gap + body.lstrip("\n")]).encode()


def _docstring(summary: str, usage: str) -> str:
    """Its first line states the fault."""
    first = first_sentence(summary)
    rest = summary.removeprefix(first).lstrip()
    lines = [*textwrap.wrap(first, 2 * WIDTH), "", *textwrap.wrap(rest, WIDTH - 5)]
    lines.append(f"`python {usage}` exits 1 while this is so, and 0 once it is mended.")
    # The summary holds a model's text, which must not end the string.
    escaped = "\n".join(line.encode("unicode_escape").decode() for line in lines)
    return '"""' + re.sub('(?<=")"|^"', r'\\"', escaped) + '\n"""'


def _title(case: Case) -> str:
    adapter = case.runtime.adapter
    return f"{adapter.name} {case.runtime.version}: " if adapter.module or adapter.program else ""


def _prelude(case: Case, origins: Origins) -> str:
    adapter = case.runtime.adapter
    lines = [f"os.environ[{literal(name)}] = {literal(value)}" for name, value in adapter.environ.items()]
    if origins.required:
        usage = f'print("usage: python {origins.usage}", file=sys.stderr)'
        lines += _block(f"if len(sys.argv) <= {len(origins.required)}:", [usage, "sys.exit(2)"])
    return "\n".join(lines + [SURVIVE_CRASH] * (case.failure.kind == "crash" and not _is_server(case)))


def _is_server(case: Case) -> bool:
    return bool(case.runtime.adapter.program) or case.failure.claim.pipeline.loaded.kind.is_server


class _Writer:
    def __init__(self, case: Case, origins: Origins) -> None:
        self.case = case
        self.failure = case.failure
        self.inputs = ["expected"]
        self.draft = Draft(origins, weights=case.runtime.options.real_weights)
        if program := case.runtime.environment.program:
            name = literal(case.runtime.adapter.program)
            self.draft.aliases[program] = f'os.environ.get("{program_variable(case)}", {name})'
        if (url := case.runtime.adapter.url) and (key := os.environ.get(url.key_variable)):
            self.draft.aliases[key] = f"os.environ[{literal(url.key_variable)}]"
        if path := served_path(case):
            self.draft.aliases[path] = f'os.environ.get("{SERVED_MODEL}", {literal(Path(path).name)})'

    def source(self) -> str:
        pipeline, *oracle = pipelines = pipelines_of(self.case)
        for each in pipelines:  # functions choose their names before variables do
            for function in [each.loaded.load.function, *[step.function for step in each.steps]]:
                self.draft.library.function(function)
        self.draft.setup.append(MAIN.rstrip())
        self._prepare()
        if not pipeline.steps:
            load = self._loading(pipeline.loaded, self.draft.name(pipeline.loaded.kind.name), ["pass"])
            return self.draft.source(["", *self._guarded(load), 'print("It loads.")'])

        values: list[str] = []
        given: dict[str, str] = {}  # the variable of each input, which the pipelines may prepare differently
        for each in pipelines:
            if repr(input := each.prepared(self.failure.input)) not in given:
                given[repr(input)] = name = self.draft.name(
                    _parameter(each.steps[0], int(each.steps[0].takes_loaded))
                )
                values.append(self.draft.assign(name, input) + self._pieces(input))
        self.inputs += given.values()
        if not oracle and self._compares():
            values.append(
                self.draft.assign("expected", self.failure.expected) + self._pieces(self.failure.expected)
            )
        names = {loaded: self.draft.name(_loaded_name(loaded, pipelines)) for loaded in _loaded(pipelines)}
        lines = [line for each in oracle for line in self._calls(each, names, given, "expected")]
        lines += self._guarded(list(self._calls(pipeline, names, given, "actual")))
        for loaded in reversed(names):
            lines = self._loading(loaded, names[loaded], lines)
        return self.draft.source([*values, "", *lines, *self._ending()])

    def laid_out(self, definitions: str, main: str) -> tuple[str, str, str]:
        """The definitions that stay, the rest of the script, and the definitions for a second file."""
        pipelines, name = pipelines_of(self.case), self.draft.library.function
        loads = [name(each.loaded.load.function) for each in pipelines]
        if _is_server(self.case):
            steps = [name(step.function) for each in pipelines for step in each.steps]
            definitions, main = inlined(definitions, main, lambda each: each in steps)
            return "", main, definitions
        apart = needed(definitions, loads)
        if apart.count("\n") <= LONGEST_LOAD or not pipelines[0].loaded.kind.runs_model:
            apart = ""
        moved = [each for node in ast.parse(apart).body for each in defined(node)]
        definitions, main = inlined(definitions, main, lambda each: each not in moved, self.inputs)
        code = Code(definitions)
        own = [code.between(*code.lines(n)) for n in code.tree.body if not set(defined(n)) & set(moved)]
        return "\n\n".join(own), main, apart

    def _compares(self) -> bool:
        """An exception is the whole fault, but a short value that is right may as well be held."""
        claim, expected = self.failure.claim, self.failure.expected
        short = claim.relation is same and not _has_arrays(expected) and len(ascii(expected)) < 200
        return short or not self.failure.raised

    def _ending(self) -> list[str]:
        if not self._compares():
            return [f'print("actual:", ascii(actual)[:{LONGEST_PRINTED}])']
        if (relation := self.failure.claim.relation) is same:
            return [*self._prints(), "sys.exit(0 if actual == expected else 1)"]
        holds = self.draft.name("holds")
        judged = f"{holds} = {self.draft.call(relation, ['actual', 'expected'], {})}"
        return [*self._prints(), judged, f"sys.exit(0 if {holds} else 1)"]

    def _prepare(self) -> None:
        origins, setup = self.draft.origins, self.draft.setup
        if origins.made:
            # Under `uv run`, that script gets the packages of its own header.
            setup.append('python = [os.environ["UV"], "run"] if "UV" in os.environ else [sys.executable]')
            run = f'subprocess.check_call([*python, HERE / "{make_model.NAME}", *sys.argv[1:]])'
            once = _block(f'if not (HERE / "{MADE}" / "finished").exists():', [run])
            setup += [run] if origins.made_from_arguments else once

    def _loading(self, loaded: Loaded, name: str, lines: list[str]) -> list[str]:
        load = loaded.load
        call = self.draft.call(load.function, [], load.arguments)
        if hasattr(load.function, "__wrapped__"):
            return _block(f"with {call} as {name}:", lines)
        return [f"{name} = {call}", *[line for line in lines if line != "pass"]]

    def _calls(
        self, pipeline: Pipeline, names: dict[Loaded, str], given: dict[str, str], result: str
    ) -> Iterator[str]:
        value = given[repr(pipeline.prepared(self.failure.input))]
        for step, following in zip(pipeline.steps, [*pipeline.steps[1:], None], strict=True):
            target = (
                self.draft.name(_parameter(following, int(following.takes_loaded))) if following else result
            )
            loaded = [names[pipeline.loaded]] * step.takes_loaded
            yield f"{target} = {self.draft.call(step.function, [*loaded, value], step.options)}"
            value = target

    def _guarded(self, lines: list[str]) -> list[str]:
        """An exception ends the script by itself. A hang must be made to."""
        raised, seconds = self.failure.raised, f"{patience(self.case):g}"
        if raised and raised.type == "hang" and _is_server(self.case):
            return [f"socket.setdefaulttimeout({seconds})", *lines]
        if raised and raised.type == "hang":
            return [f"faulthandler.dump_traceback_later({seconds}, exit=True)  # exits 1 on a hang", *lines]
        if raised and raised.type not in raised.FATAL and printable(str(raised)) != str(raised):
            traceback = self.draft.library.imported("import traceback", "traceback")
            return [*_block("try:", lines), ESCAPED_TRACEBACK.format(traceback)]
        return lines

    def _prints(self) -> list[str]:
        expected, actual = self.failure.expected, self.failure.actual
        if printed := self.failure.claim.printed:
            return [f"print({self.draft.call(printed, ['actual', 'expected'], {})})"]
        if not _has_arrays(expected):
            if max(len(ascii(expected)), len(ascii(actual))) <= LONGEST_PRINTED:
                return ['print("expected:", ascii(expected))', 'print("actual:  ", ascii(actual))']
            if re.search(r"\d\.\d{8}", ascii(expected)):  # nested logits, which part at once by rounding
                brief = self.draft.library.imported("import reprlib", "reprlib")
                return [f'print("expected:", {brief}.repr(expected), "\\nactual:  ", {brief}.repr(actual))']
            first = "[0]" * (isinstance(expected, list) and isinstance(actual, str) and bool(expected))
            return [
                f"shown = [ascii(expected{first}), ascii(actual)]",
                "start = max(len(os.path.commonprefix(shown)) - 60, 0)  # just before they part",
                'print("expected:", shown[0][start : start + 200])',
                'print("actual:  ", shown[1][start : start + 200])',
            ]
        if _rows_of_logits(expected, actual):
            shown = '"expected:", right[-1, :3], "actual:", got[-1, :3]'
            line = f'print({shown}, "largest gaps:", abs(got - right).max(-1))'
            return _block("for got, right in zip(actual, expected):", [line])
        numpy_name = self.draft.library.imported("import numpy as np", "np")
        return [
            f"{numpy_name}.set_printoptions(precision=3, threshold=8, edgeitems=2, suppress=True)",
            'print("expected:", expected, "actual:", actual, sep="\\n")',
        ]

    def _pieces(self, value: Any) -> str:
        """A comment that spells out a few token ids."""
        ids, pieces = value if isinstance(value, list) else [value], self.case.finding.pieces
        if not ids or not all(type(id) is int and str(id) in pieces for id in ids):
            return ""
        comment = "  # " + " ".join(literal(pieces[str(id)]) for id in ids)
        return comment if len(comment) + len(str(ids)) < WIDTH - 12 else ""


def _block(opening: str, lines: list[str]) -> list[str]:
    return [opening, *[textwrap.indent(line, "    ") for line in lines]]


def _parameter(step: Step, index: int) -> str:
    return list(inspect.signature(step.function).parameters)[index]


def _loaded(pipelines: list[Pipeline]) -> list[Loaded]:
    return list(dict.fromkeys(pipeline.loaded for pipeline in pipelines))


def _loaded_name(loaded: Loaded, pipelines: list[Pipeline]) -> str:
    """What its operations call it."""
    steps = [step for pipeline in pipelines if pipeline.loaded is loaded for step in pipeline.steps]
    names = [_parameter(step, 0) for step in steps if hasattr(step.function, "operation")]
    return names[0] if names else loaded.kind.name


def _has_arrays(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_arrays, value.values() if isinstance(value, dict) else value))
    return isinstance(value, numpy.ndarray)


def _rows_of_logits(expected: Any, actual: Any) -> bool:
    """Whether both are lists of matrices, pair by pair of one shape."""
    return (
        isinstance(expected, list)
        and isinstance(actual, list)
        and all(isinstance(each, numpy.ndarray) and each.ndim == 2 for each in expected + actual)
        and all(got.shape == right.shape for got, right in zip(actual, expected, strict=False))
    )
