"""The part of a script that calls a server's own endpoints, such as llama-server's /tokenize.

The adapter's operations take the server's port, and send their requests with `post(port, path, body)`.
The script has those operations as they are, and a minimal `post` of its own.
"""

import ast

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness.repro import script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.draft import ScriptDraft
from llm_conformance.harness.repro.server.judging import comparison, printed
from llm_conformance.harness.repro.server.openai import require_response
from llm_conformance.harness.repro.server.start import indented
from llm_conformance.harness.workers.pipeline import Pipeline

POST = "post"
REQUIRE_STARTED = """\
if server.poll() is not None:
    sys.exit(f"expected: a running server\\nactual:   the server exited with status {server.returncode}")
print("The server started.")"""


def post_function(raised: Raised | None) -> list[str]:
    lines = ["return json.load(send(port, path, body))"]
    if raised:
        lines = [require_response("send(port, path, body)", raised), "return json.loads(text)"]
    return [f"def {POST}(port, path, body):", *indented(lines), ""]


def operation_lines(case: ReproCase, draft: ScriptDraft) -> list[str]:
    failure, (tested, *oracles) = case.failure, script.pipelines_of(case)
    if not tested.steps:
        return [REQUIRE_STARTED]
    lines = post_function(failure.raised)
    for oracle in oracles:
        lines += _call_lines(draft, oracle, failure.input, "expected")
    lines += _call_lines(draft, tested, failure.input, "actual")
    if failure.raised:
        return [*lines, 'print("The server responded correctly.")']
    if oracles:
        return [*lines, *printed(draft.call(failure.claim.relation, ["actual", "expected"], {}))]
    return [*lines, *comparison(draft, failure.claim.relation, failure.expected, failure.actual)]


def _call_lines(draft: ScriptDraft, pipeline: Pipeline, input: object, target: str) -> list[str]:
    value = draft.new_variable("request")
    assignment = draft.assign(value, pipeline.prepare_input(input))
    for step in pipeline.steps:
        value = draft.call(
            step.function, ["port", value] if step.takes_loaded_object else [value], step.options
        )
    return [assignment, f"{target} = {value}"]


def copied_definitions(source: str, used_by: str) -> tuple[list[str], list[str]]:
    """The imports and definitions in `source` that `used_by` needs, leaving out the adapter's own `post`."""
    needed, imports, definitions = _names_in(ast.parse(used_by)), list[str](), list[str]()
    for node in reversed(ast.parse(source).body):  # a definition follows those that it uses
        text = ast.get_source_segment(source, node) or ""
        if isinstance(node, ast.Import | ast.ImportFrom):
            if any((alias.asname or alias.name).partition(".")[0] in needed for alias in node.names):
                imports.insert(0, text)
        elif (names := {node.name} if isinstance(node, ast.FunctionDef) else _stored_names(node)) & needed - {
            POST
        }:
            needed |= _names_in(node) | names
            definitions.insert(0, text)
    return imports, definitions


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _stored_names(tree: ast.AST) -> set[str]:
    return {
        node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
