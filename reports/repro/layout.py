"""Sets a script's parts on the page, as loosely as its limit of lines allows."""

import re
import textwrap
from dataclasses import dataclass
from functools import partial

from llm_conformance.reports.repro import tidy
from llm_conformance.reports.repro.inline import inline, inline_expressions
from llm_conformance.reports.repro.literals import WIDTH

MOST_LINES = 80
# Each costs some readability, and is tried only while the script is too long.
SHORTENINGS = (str, tidy.drop_docstrings, inline_expressions, tidy.refill, partial(inline, with_blocks=True))


@dataclass(frozen=True)
class Parts:
    header: str
    summary: str
    usage: str
    prelude: str  # what must come before the runtime is imported
    source: str


def lay_out(parts: Parts) -> str:
    source = parts.source
    text = _layout(parts, source, blank_lines=2)
    for shorten in SHORTENINGS:
        if text.count("\n") <= MOST_LINES:
            return text
        source = shorten(source)
        text = _layout(parts, source, blank_lines=1)
    # Blank lines go last, and only if that is enough.
    dense = _layout(parts, source, blank_lines=0)
    return dense if dense.count("\n") <= MOST_LINES < text.count("\n") else text


def _layout(parts: Parts, source: str, blank_lines: int) -> str:
    standard, others, body = tidy.split_imports(source + parts.prelude)
    body = tidy.spaced(body.removesuffix(parts.prelude), blank_lines)
    head = parts.header + _docstring(parts, most_lines=blank_lines + 1)
    if blank_lines == 2:
        sections = [head, "\n".join(standard), parts.prelude, "\n".join(others)]
        return "\n\n".join([*filter(None, sections), "\n" * body.startswith(("def", "class", "@")) + body])
    gap = [""] * blank_lines
    return "\n".join([head, *_merged(standard), *gap, parts.prelude, *_merged(others), *gap, body])


def _merged(imports: list[str]) -> list[str]:
    modules = [line.removeprefix("import ") for line in imports if line.startswith("import ")]
    return [f"import {', '.join(modules)}"] * bool(modules) + imports[len(modules) :]


def _docstring(parts: Parts, most_lines: int) -> str:
    lines = textwrap.wrap(parts.summary, WIDTH - 5, max_lines=most_lines, placeholder=" ...")
    lines.append(f"`python {parts.usage}` exits 1 while this is so, 0 once it is mended, 2 if it cannot run.")
    # The summary holds a model's text, which must not end the string.
    escaped = "\n".join(line.encode("unicode_escape").decode() for line in lines)
    return '"""' + re.sub('(?<=")"|^"', r'\\"', escaped) + '"""'
