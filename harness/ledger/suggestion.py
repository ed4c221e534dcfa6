"""Writes the ledger entry for a new fault, as narrow as its failures allow."""

import contextlib
import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import regex
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from llm_conformance.fixtures.errors import ModelError, Unsupported
from llm_conformance.fixtures.model import Model
from llm_conformance.harness.claim import Failure
from llm_conformance.harness.environments import releases
from llm_conformance.harness.inputs import GROUPS
from llm_conformance.harness.ledger.signatures import signatures
from llm_conformance.harness.ledger.signatures.text import Shaped
from llm_conformance.harness.rules import input_kind
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.parting import is_ids, middles
from llm_conformance.reports.results import Finding

Table = dict[str, Any]
MOST_RANGES = 12
LONGEST_PATTERN = 120
OF_TEXTS = ("rewrites", "text", "ids")  # signatures of a fault that any claim may meet
HEADROOM = 4  # an error differs so much from input to input


class NotToml(Exception):
    """TOML has no null, and no lone surrogate."""


def suggested_entry(
    finding: Finding, failures: list[Failure], property: str, runtime: Runtime, model: Model
) -> str:
    """`failures` begin with the finding's own. Empty if a ledger cannot hold its input."""
    first, name = failures[0], runtime.adapter.name
    digest = hashlib.sha256(
        json.dumps([finding.claim, finding.ways, finding.input, model.model_type]).encode()
    ).hexdigest()[:6]
    size = max(each.size for each in failures)
    signature = _signature(failures, input_kind(property, first.claim.label, name), model)
    table = {
        "id": re.sub(r"[^a-z0-9]+", "-", f"{name} {property} {digest}".lower()),
        "runtime": name,
        "versions": _versions(runtime),
        "property": property,
        "claim": finding.claim,
        **({} if signature["name"] in OF_TEXTS else {"claims": [finding.claim]}),
        **({"model_type": [model.model_type]} if model.model_type else {}),
        "ways": f"^({'|'.join(map(_escaped, finding.ways))})$",
        "input": finding.input,
        "signature": signature,
        **({"max_error": float(f"{HEADROOM * size:.2g}")} if 0 < size < math.inf else {}),
        "reason": finding.headline,
    }
    try:
        return "[[known]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
    except NotToml:
        return ""


def _versions(runtime: Runtime) -> str:
    with contextlib.suppress(InvalidSpecifier):
        if releases.within(runtime.adapter, runtime.versions, SpecifierSet(f">={runtime.version}")):
            return f">={runtime.version}"
    return ""


def _signature(failures: list[Failure], kind: str | None, model: Model) -> Table:
    """The narrowest that fits the first failure, of those that fit the most."""

    def fits(table: Table) -> tuple[bool, int]:
        signature = signatures()[table["name"]](**{k: v for k, v in table.items() if k != "name"})
        if not signature.reads(kind):
            return False, 0
        signature = signature.for_model(model)
        matched = [signature.matches(each.input, *each.shown) for each in failures]
        return matched[0], sum(matched)

    return max(_candidates(failures, model), key=fits)


def _candidates(failures: list[Failure], model: Model) -> Iterator[Table]:
    """Those that can take their trigger out come first, since the search then goes on behind them."""
    first = failures[0]
    input, actual = first.input, first.shown[1]
    error = (
        "^" + re.sub(r"\d+", r"\\d+", _escaped(actual.partition("\n")[0].partition("/")[0][:60]))
        if first.raised
        else ""
    )
    if first.claim.pipeline.loaded.kind.has_vocabulary:
        yield from _of_texts(failures, {"actual": error} if error else _shape(failures, model))
    outcome = {"raises": error, "wrong": False} if error else {"wrong": True}
    if isinstance(input, dict):
        if options := [name for group in GROUPS for name in input.get(group, ())]:
            yield {"name": "with_options", "any_of": options[:1], "all_of": options[1:], **outcome}
        if len(input.get("prompts", ())) > 1:
            yield from ({"name": "in_batch", "rows": rows, **outcome} for rows in ("padded", "several"))
    elif isinstance(input, list) and input and all(isinstance(each, list) and each for each in input):
        for step in [each[0] for each in input if isinstance(each[0], str) and each[0] != "extend"][-1:]:
            yield {"name": "after_step", "step": step, **outcome}
            yield {"name": "in_rows", "any_of": [step], **outcome}
        for tokens in ("one", "several", "any"):
            yield {"name": "warm_feed", "tokens": tokens, **({"raises": error} if error else {})}
    exact = {"actual": error or _whole(actual)} if not first.size else {}
    yield {"name": "shows", "input": _whole(input), **exact}
    if error:
        yield {"name": "shows", "actual": error}


def _shape(failures: list[Failure], model: Model) -> Table:
    """How all the outputs are wrong. Without that, an entry would also take a crash on its trigger."""
    shapes: list[Table] = [{"differs_in": ""}, {"only": "drops"}, {"only": "adds"}, {"differs_in": "(?s).+"}]
    with contextlib.suppress(Unsupported, ModelError):  # the model has no vocabulary
        for shape in shapes:
            if all(Shaped(model=model, **shape).fits(*each.shown) for each in failures if not each.raised):
                return shape
    return {}


def _of_texts(failures: list[Failure], shows: Table) -> Iterator[Table]:
    input, (expected, actual) = failures[0].input, failures[0].shown
    if not failures[0].raised and isinstance(expected, str) and isinstance(actual, str):
        start, lost, gained = middles(expected, actual)
        if 0 < len(lost) <= LONGEST_PATTERN and "\\" not in gained:
            before, after = _escaped(expected[:start][-1:]), _escaped(expected[start + len(lost) :][:1])
            beside = f"(?<={before})" * bool(before) + _escaped(lost) + f"(?={after})" * bool(after)
            for pattern in (beside, _escaped(lost), _like(lost)):
                yield {"name": "rewrites", "pattern": pattern, "to": gained}
    for text in _texts(input)[:4]:
        yield from (
            {"name": "text", "pattern": each, **shows}
            for each in (_escaped(text), *_odd_ones(text), _like(text))
        )
    singles = sorted({f.input[0] for f in failures if is_ids(f.input) and len(f.input) == 1})
    runs = [[id for _, id in run] for _, run in groupby(enumerate(singles), lambda pair: pair[1] - pair[0])]
    if 0 < len(runs) <= MOST_RANGES:
        yield {"name": "ids", "ranges": [[run[0], run[-1]] for run in runs], **shows}
    for which in ("no token", "part of a character"):
        yield {"name": "ids", "which": which, **shows}
    yield {"name": "text", "pattern": "@special", **shows}


def _like(text: str) -> str:
    """With a little between its characters. Without the atomic groups, a near miss takes exponential time."""
    return "(?s)" + _escaped(text[0]) + "".join(f"(?>.{{0,40}}?{_escaped(each)})" for each in text[1:])


def _odd_ones(text: str) -> list[str]:
    """Each character that is no letter or digit of ASCII, and then all of its category."""
    odd = [each for each in dict.fromkeys(text) if not (each.isascii() and each.isalnum())][:4]
    return [*map(_escaped, odd), *(rf"\p{{{unicodedata.category(each)}}}" for each in odd)]


def _texts(input: Any) -> list[str]:
    """A text, or the contents of messages."""
    if isinstance(input, list):
        return [
            text for each in input for text in _texts(each.get("content") if isinstance(each, dict) else each)
        ]
    return [input] if isinstance(input, str) and 0 < len(input) <= LONGEST_PATTERN else []


def _whole(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return f"^{_escaped(text[:LONGEST_PATTERN])}" + "$" * (len(text) <= LONGEST_PATTERN)


def _escaped(text: str) -> str:
    return regex.escape(text, literal_spaces=True).replace("@", "[@]")


def _toml(value: Any) -> str:
    """On one line, and in ASCII, so that no terminal or editor alters it."""
    if isinstance(value, dict):
        keys = [key if re.fullmatch(r"[a-z_]+", key) else _toml(key) for key in value]
        return "{ " + ", ".join(f"{k} = {_toml(v)}" for k, v in zip(keys, value.values(), strict=True)) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    if value is None or (isinstance(value, str) and re.search("[\ud800-\udfff]", value)):
        raise NotToml
    written = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[^ -~]", lambda each: f"\\U{ord(each[0]):08x}".replace("U0000", "u"), written)
