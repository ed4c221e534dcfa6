"""One model, one runtime and one property."""

from dataclasses import dataclass

from llm_conformance.adapters.registry import FILES
from llm_conformance.harness.rules import Rule, properties

EVERY_ARCHITECTURE = "tiny:all"


@dataclass(frozen=True)
class Cell:
    model: str
    runtime: str  # NAME or NAME==VERSION
    property: str

    def runtime_name(self) -> str:
        return self.runtime.partition("==")[0]

    def rules(self) -> list[Rule]:
        return [each for each in properties()[self.property] if each.files == (self.runtime_name() == FILES)]
