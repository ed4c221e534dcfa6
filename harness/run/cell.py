"""A cell of the result matrix: one property, for one model in one runtime."""

from dataclasses import dataclass

from llm_conformance.adapters.registry import FILES_RUNTIME
from llm_conformance.harness.rules import Rule, properties

ALL_TINY_MODELS_NAME = "tiny:all"


@dataclass(frozen=True)
class Cell:
    model: str
    runtime: str  # NAME or NAME==VERSION
    property: str

    def runtime_name(self) -> str:
        return self.runtime.partition("==")[0]

    def rules(self) -> list[Rule]:
        return [
            rule
            for rule in properties()[self.property]
            if rule.files == (self.runtime_name() == FILES_RUNTIME)
        ]
