"""The capabilities that a runtime is declared to lack, and what follows when it refuses something.

docs/adapters.md describes the gaps.toml files.
"""

import json
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, NoReturn

from packaging.specifiers import SpecifierSet

from llm_conformance.adapters.errors import BadAdapter, CannotJudge, DeclaredAbsent, Raised
from llm_conformance.fixtures.facts import Facts, has_facts, require_known_facts
from llm_conformance.fixtures.model import Model

# The reason ids of what no gaps.toml names.
OLD_RELEASE, REFUSED = "old-release", "refused"


@dataclass(frozen=True)
class Gap:
    reason: str
    id: str = REFUSED  # the capability
    shows: str = ""  # a pattern for the exception with which the runtime refuses, as "Type: message"
    # A model has the gap if it has one of these types, or matches `config` or `only_on`.
    on: list[str] | Literal["all"] | None = None
    config: str = ""
    only_on: Facts = field(default_factory=dict)
    versions: str = ""
    # The runtime says so itself, so it counts for old releases and new model types as well.
    refusal: bool = False

    def __post_init__(self) -> None:
        for pattern in (self.shows, self.config):
            re.compile(pattern)
        SpecifierSet(self.versions)
        require_known_facts(self.only_on)

    @property
    def on_every_model(self) -> bool:
        return self.on == "all" or not (self.on is not None or self.config or self.only_on)


@dataclass(frozen=True)
class Gaps:
    architectures: list[str]  # the model types of the tested release
    gaps: list[Gap]

    def applies(self, gap: Gap, model: Model | None, old: bool) -> bool:
        if gap.on_every_model or model is None:
            return gap.on_every_model
        untested = old or (bool(self.architectures) and model.model_type not in self.architectures)
        return bool(
            model.model_type in (gap.on or [])
            or (gap.refusal and untested)
            or (gap.config and re.search(gap.config, json.dumps(model.config)))
            or (gap.only_on and has_facts(model, gap.only_on))
        )


@cache
def read_gaps(file: Path | None) -> Gaps:
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8")) if file else {}
        return Gaps(content.get("architectures", []), [Gap(**table) for table in content.get("gap", [])])
    except (OSError, TypeError, ValueError, re.error) as error:
        raise BadAdapter(f"Cannot read the gaps in {file}: {error}") from error


@dataclass(frozen=True)
class Release:
    """A runtime as it is installed, with the model that is being judged."""

    name: str  # with its version or its address
    old: bool  # it comes before the tested release
    gaps: Sequence[Gap] | None  # those of this version and model. None: its adapter has no gaps.toml

    def declared(self, capability: str) -> DeclaredAbsent | None:
        return next(
            (DeclaredAbsent(gap.id, gap.reason) for gap in self.gaps or [] if gap.id == capability), None
        )

    def lacking(self, capability: str, detail: str = "") -> DeclaredAbsent | CannotJudge:
        """What it means that the runtime was found to lack a capability."""
        if declared := self.declared(capability):
            return declared
        what = f"{self.name} lacks the capability {capability}"
        if detail:
            what += f" ({detail})"
        if self.old or self.gaps is None:
            return DeclaredAbsent(capability, what)
        return CannotJudge(f"{what}. Its gaps.toml does not declare that for this model and version.")

    def raise_unless_finding(self, raised: Raised) -> None:
        """Raises DeclaredAbsent on a known refusal, and CannotJudge on a fault that is not the call's."""
        if raised.blame == "access":
            raise CannotJudge(f"{self.name} cannot be judged: {raised}")
        if raised.blame == "unsupported":
            self._raise_declined(raised.message)
        self.raise_if_listed(str(raised))
        if raised.blame == "installation":
            raise CannotJudge(f"{self.name} cannot import what it needs: {raised}")
        if raised.blame == "adapter" and self.old:
            raise DeclaredAbsent(OLD_RELEASE, f"{self.name} lacks this API ({raised})")
        if raised.blame == "adapter":
            raise CannotJudge(f"The adapter does not fit {self.name}: {raised}")

    def raise_if_listed(self, exception: str) -> None:
        for gap in self.gaps or []:
            if gap.shows and re.search(gap.shows, exception):
                raise DeclaredAbsent(gap.id, gap.reason)

    def _raise_declined(self, message: str) -> NoReturn:
        """An adapter's NotImplementedError begins with a capability's id, or is a plain sentence."""
        self.raise_if_listed(message)
        if named := re.fullmatch(r"([\w.-]+)(?:: (.*))?", message, re.DOTALL):
            raise self.lacking(named[1], named[2] or "")
        if self.old or self.gaps is None:
            raise DeclaredAbsent(OLD_RELEASE if self.old else REFUSED, message)
        raise CannotJudge(f"In {self.name}, {message}. That is no known gap of the tested release.")
