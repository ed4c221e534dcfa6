"""Which cells of the matrix a run judges, and in which order."""

from dataclasses import dataclass

from llm_conformance.adapters.protocol import marked
from llm_conformance.adapters.registry import FILES, installed_adapters
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import Rule, properties, select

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


def plan(options: Options) -> list[Cell]:
    """Runtime by runtime, so that each is imported once and few are in memory together."""
    ids = select(options.properties)
    cells = []
    for runtime in options.runtimes or sorted(installed_adapters(), key=_slow_first):
        for model in options.models or PROFILES:
            if model == EVERY_ARCHITECTURE:
                cells += _every_architecture(runtime, ids, options)
            else:
                cells += [Cell(model, runtime, id) for id in ids]
    return list(dict.fromkeys(cells))


def _slow_first(runtime: str) -> tuple[bool, bool]:
    """After the files, those that run models: the rest load meanwhile, and even out xdist's processes."""
    return runtime != FILES, not _provides(runtime, "twin")


def _provides(runtime: str, kind: str) -> bool:
    module = installed_adapters()[runtime.partition("==")[0]]
    return any(provider.provides == kind for provider in marked(module, "provides"))


def _every_architecture(runtime: str, ids: list[str], options: Options) -> list[Cell]:
    """Each runtime names its own architectures, and only properties that need no tokenizer apply."""
    from llm_conformance.harness.session import Session

    if not _provides(runtime, "architectures"):
        return []
    with Session(options) as session:
        names = session.architectures(runtime)
    ids = [id for id in ids if any("twin" in each.needs for each in properties()[id])]
    return [Cell(f"tiny:{name}", runtime, id) for name in names for id in ids]
