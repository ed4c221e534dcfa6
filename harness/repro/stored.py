"""case.json: a finding in the form that `replay` and `bisect` run again."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.privacy import local_name, remembered_name
from llm_conformance.harness.repro.case import Case
from llm_conformance.reports.formats import FORMAT, read_json

NAME = "case.json"
# The options that decide which claims a property states, and on what.
SETTINGS = ("effort", "seed", "real_weights", "device", "dtype", "timeout")


@dataclass(frozen=True)
class StoredCase:
    model: str  # as the user gave it. In the file, an absolute path has its public name
    gguf: str | None
    runtime: str
    runtime_version: str
    property: str
    claim: str
    way: str | None  # the pipeline's name. None: every one of the claim
    input: Any
    expected: Any
    actual: Any
    summary: str
    settings: dict[str, Any]
    revision: str | None = None  # of a hub model
    base: str | None = None  # as the user gave it

    @classmethod
    def of(cls, case: Case) -> "StoredCase":
        finding, options = case.finding, case.runtime.options
        return cls(
            model=remembered_name(case.model.name),
            gguf=remembered_name(options.gguf) if options.gguf else None,
            runtime=case.runtime.adapter.name,
            runtime_version=case.runtime.version,
            property=case.property,
            claim=finding.claim,
            way=case.failure.claim.stated.pipeline.name,
            input=finding.input,
            expected=finding.expected,
            actual=finding.actual,
            summary=finding.summary,
            settings={name: getattr(options, name) for name in SETTINGS},
            revision=case.model.revision,
            base=remembered_name(options.base) if options.base else None,
        )

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def options(self, places: Options) -> Options:
        """The options of the run that found it, but with the runtimes where `places` has them."""
        settings = {name: self.settings[name] for name in SETTINGS}
        settings["effort"] = Effort(settings["effort"])
        return replace(
            places,
            **settings,
            gguf=Path(self.gguf) if self.gguf else None,
            revision=self.revision,
            base=self.base,
            no_known=True,
            known=(),
        )


def read_case(path: Path) -> StoredCase:
    """`path` is a bundle's folder, its zip, its case.json or its repro.py. Raises UsageError."""
    if path.name == "repro.py":
        path = path.parent
    data = read_json(path / NAME if path.is_dir() else path, "case", member=NAME)
    data |= {name: local_name(data[name]) for name in ("model", "gguf", "base") if data.get(name)}
    return StoredCase(**{name: data[name] for name in StoredCase.__dataclass_fields__ if name in data})
