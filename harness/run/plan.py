"""Which cells of the matrix a run judges, and in which order."""

from llm_conformance.adapters.protocol import marked
from llm_conformance.adapters.registry import FILES, installed_adapters, usual_runtimes
from llm_conformance.adapters.roles import Architectures, Kind
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import properties, select
from llm_conformance.harness.run.cell import EVERY_ARCHITECTURE, Cell
from llm_conformance.harness.run.session import Session


def plan(options: Options) -> list[Cell]:
    """Runtime by runtime, so that each is imported once and few are in memory together."""
    cells = []
    for runtime in options.runtimes or sorted(usual_runtimes(), key=_slow_first):
        ids = _for_runtime(runtime, select(options.properties))
        for model in options.models or PROFILES:
            if model == EVERY_ARCHITECTURE:
                cells += _every_architecture(runtime, ids, options)
            else:
                cells += [Cell(model, runtime, id) for id in ids]
    return _share(list(dict.fromkeys(cells)), *options.shard)


def _share(cells: list[Cell], shard: int, shards: int) -> list[Cell]:
    """The cells of one model in one runtime stay together, since they share what is loaded."""
    groups = set(list(dict.fromkeys((cell.model, cell.runtime) for cell in cells))[shard - 1 :: shards])
    return [cell for cell in cells if (cell.model, cell.runtime) in groups]


def _for_runtime(runtime: str, ids: list[str]) -> list[str]:
    """One that is on demand gets no cell for a side that it lacks, unless it would then have none at all."""
    if not installed_adapters()[runtime.partition("==")[0]].ADAPTER.on_demand:
        return ids
    provided = _provided(runtime)
    return [id for id in ids if any(k in provided for each in properties()[id] for k in each.kinds)] or ids


def _slow_first(runtime: str) -> tuple[bool, bool]:
    """After the files, those that run models: the quick ones then even out xdist's processes."""
    return runtime != FILES, not any(kind.runs_model for kind in _provided(runtime))


def _provided(runtime: str) -> list[type[Kind]]:
    module = installed_adapters()[runtime.partition("==")[0]]
    return [provider.provides for provider in marked(module, "provides")]


def _every_architecture(runtime: str, ids: list[str], options: Options) -> list[Cell]:
    """Each runtime names its own architectures, and only properties that need no tokenizer apply."""
    if Architectures not in _provided(runtime):
        return []
    with Session(options) as session:
        names = session.architectures(runtime)
    ids = [id for id in ids if any(kind.runs_model for each in properties()[id] for kind, _ in each.loads)]
    return [Cell(f"tiny:{name}", runtime, id) for name in names for id in ids]
