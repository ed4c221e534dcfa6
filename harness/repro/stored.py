"""case.json: a finding in the form that `replay` and `bisect` can run again."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.privacy import anonymize_path, restore_anonymized_path
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.reports.formats import FILE_FORMAT_VERSION, read_json

FILE_NAME = "case.json"
# The options that determine which claims a property makes, and on which inputs.
STORED_OPTIONS = ("effort", "seed", "real_weights", "device", "dtype", "timeout")


@dataclass(frozen=True)
class StoredCase:
    model: str  # as the user gave it; an absolute path is anonymized in the file
    gguf: str | None
    runtime: str
    runtime_version: str
    property: str
    claim: str
    way: str | None  # the pipeline's name; None means every pipeline of the claim
    input: Any
    expected: Any
    actual: Any
    summary: str
    settings: dict[str, Any]
    revision: str | None = None  # of a hub model
    base: str | None = None  # as the user gave it
    source: str | None = None

    @classmethod
    def from_case(cls, case: ReproCase) -> "StoredCase":
        finding, options = case.finding, case.runtime.options
        return cls(
            model=anonymize_path(case.model.name),
            gguf=anonymize_path(options.gguf) if options.gguf else None,
            runtime=case.runtime.adapter.name,
            runtime_version=case.runtime.version,
            property=case.property,
            claim=finding.claim,
            way=case.failure.claim.original_claim.pipeline.name,
            input=finding.input,
            expected=finding.expected,
            actual=finding.actual,
            summary=finding.summary,
            settings={name: getattr(options, name) for name in STORED_OPTIONS},
            revision=case.model.revision,
            base=anonymize_path(options.base) if options.base else None,
            source=anonymize_path(options.source) if options.source else None,
        )

    def to_json(self) -> dict[str, Any]:
        return {"format": FILE_FORMAT_VERSION, **asdict(self)}

    def options(self, places: Options) -> Options:
        """The options of the original run, with the runtimes' locations taken from `places`."""
        settings = {name: self.settings[name] for name in STORED_OPTIONS}
        settings["effort"] = Effort(settings["effort"])
        return replace(
            places,
            **settings,
            gguf=Path(self.gguf) if self.gguf else None,
            revision=self.revision,
            base=self.base,
            source=self.source,
            no_known=True,
            known=(),
        )


def read_case(path: Path) -> StoredCase:
    """`path` is a bundle's folder, its zip, its case.json or its repro.py. Raises UsageError."""
    if path.name == "repro.py":
        path = path.parent
    data = read_json(path / FILE_NAME if path.is_dir() else path, "case", member=FILE_NAME)
    data |= {
        name: restore_anonymized_path(data[name])
        for name in ("model", "gguf", "base", "source")
        if data.get(name)
    }
    return StoredCase(**{name: data[name] for name in StoredCase.__dataclass_fields__ if name in data})
