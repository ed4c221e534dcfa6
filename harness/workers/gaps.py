"""The capabilities that a runtime is declared to lack, and how to classify an exception that it raises.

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
from llm_conformance.fixtures.facts import RequiredModelFacts, model_has_facts, validate_model_fact_names
from llm_conformance.fixtures.model import Model

# The reason ids of refusals that no gaps.toml declares.
OLD_RELEASE, REFUSED = "old-release", "refused"


@dataclass(frozen=True)
class Gap:
    reason: str
    id: str = REFUSED  # the capability
    shows: str = ""  # a regex for the exception that the runtime raises, as "Type: message"
    # A model has the gap if it has one of these types, or matches `config` or `only_on`.
    on: list[str] | Literal["all"] | None = None
    config: str = ""
    only_on: RequiredModelFacts = field(default_factory=dict)
    versions: str = ""
    # The runtime itself reports the refusal, so the gap also applies to old releases and new model types.
    refusal: bool = False

    def __post_init__(self) -> None:
        for pattern in (self.shows, self.config):
            re.compile(pattern)
        SpecifierSet(self.versions)
        validate_model_fact_names(self.only_on)

    @property
    def applies_to_all_models(self) -> bool:
        return self.on == "all" or not (self.on is not None or self.config or self.only_on)


@dataclass(frozen=True)
class DeclaredGaps:
    architectures: list[str]  # the model types of the tested release
    gaps: list[Gap]

    def applies(self, gap: Gap, model: Model | None, old: bool) -> bool:
        if gap.applies_to_all_models or model is None:
            return gap.applies_to_all_models
        untested = old or (bool(self.architectures) and model.model_type not in self.architectures)
        return bool(
            model.model_type in (gap.on or [])
            or (gap.refusal and untested)
            or (gap.config and re.search(gap.config, json.dumps(model.config)))
            or (gap.only_on and model_has_facts(model, gap.only_on))
        )


@cache
def read_declared_gaps(file: Path | None) -> DeclaredGaps:
    try:
        content = tomllib.loads(file.read_text(encoding="utf-8")) if file else {}
        return DeclaredGaps(
            content.get("architectures", []), [Gap(**table) for table in content.get("gap", [])]
        )
    except (OSError, TypeError, ValueError, re.error) as error:
        raise BadAdapter(f"Cannot read the gaps in {file}: {error}") from error


@dataclass(frozen=True)
class RuntimeRelease:
    """An installed release of a runtime, with the gaps that apply to the current model."""

    name: str  # includes the version, and the URL if there is one
    is_older_than_tested: bool  # older than the tested release
    gaps: Sequence[Gap] | None  # None if the adapter has no gaps.toml

    def declared_gap_error(self, capability: str) -> DeclaredAbsent | None:
        return next(
            (DeclaredAbsent(gap.id, gap.reason) for gap in self.gaps or [] if gap.id == capability), None
        )

    def missing_capability_error(self, capability: str, detail: str = "") -> DeclaredAbsent | CannotJudge:
        """The exception to raise when the runtime turns out to lack a capability."""
        if gap := self.declared_gap_error(capability):
            return gap
        message = f"{self.name} lacks the capability {capability}"
        if detail:
            message += f" ({detail})"
        if self.is_older_than_tested or self.gaps is None:
            return DeclaredAbsent(capability, message)
        return CannotJudge(
            f"{message}. This is reported as an error, because the adapter's list of known limitations "
            "(gaps.toml) does not declare that for this model and version."
        )

    def raise_unless_runtime_is_at_fault(self, raised: Raised) -> None:
        """Returns only if the exception is the runtime's fault.

        Raises DeclaredAbsent for a declared refusal, and CannotJudge for a problem in the adapter or the
        set-up.
        """
        if raised.blame == "access":
            raise CannotJudge(f"{self.name} could not be tested: {raised}")
        if raised.blame == "unsupported":
            self._raise_for_unimplemented_operation(raised.message)
        self.raise_if_declared_gap(str(raised))
        if raised.blame == "installation":
            raise CannotJudge(f"{self.name} cannot import one of its dependencies: {raised}")
        if raised.blame == "adapter" and self.is_older_than_tested:
            raise DeclaredAbsent(OLD_RELEASE, f"{self.name} is too old to have the API under test ({raised})")
        if raised.blame == "adapter":
            raise CannotJudge(f"llm-conformance's adapter does not match the API of {self.name}: {raised}")

    def raise_if_declared_gap(self, exception: str) -> None:
        for gap in self.gaps or []:
            if gap.shows and re.search(gap.shows, exception):
                raise DeclaredAbsent(gap.id, gap.reason)

    def _raise_for_unimplemented_operation(self, message: str) -> NoReturn:
        """Handles an adapter's NotImplementedError, whose message is "CAPABILITY[: detail]" or a sentence."""
        self.raise_if_declared_gap(message)
        if match := re.fullmatch(r"([\w.-]+)(?:: (.*))?", message, re.DOTALL):
            raise self.missing_capability_error(match[1], match[2] or "")
        if self.is_older_than_tested or self.gaps is None:
            raise DeclaredAbsent(OLD_RELEASE if self.is_older_than_tested else REFUSED, message)
        raise CannotJudge(
            f"In {self.name}, {message}. This is reported as an error, because the adapter's list of known "
            "limitations (gaps.toml) does not declare that."
        )
