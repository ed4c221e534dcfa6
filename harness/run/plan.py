"""Decides which cells a run judges, and in which order."""

from llm_conformance.adapters.protocol import functions_marked_with
from llm_conformance.adapters.registry import FILES_RUNTIME, default_runtimes, installed_adapters
from llm_conformance.adapters.roles import KINDS, Architectures, Kind, Port, Twin
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.options import Options
from llm_conformance.harness.rules import properties, select_property_ids
from llm_conformance.harness.run.cell import ALL_TINY_MODELS_NAME, Cell
from llm_conformance.harness.run.session import Session


def plan_cells(options: Options) -> list[Cell]:
    """The cells, grouped by runtime, so that each is imported once and few are in memory at a time."""
    cells = []
    for runtime in options.runtimes or sorted(default_runtimes(), key=_runtime_sort_key):
        ids = _properties_for_runtime(runtime, select_property_ids(options.properties))
        for model in options.models or PROFILES:
            if model == ALL_TINY_MODELS_NAME:
                cells += _cells_for_all_architectures(runtime, ids, options)
            else:
                cells += [Cell(model, runtime, id) for id in ids]
    return _cells_of_shard(list(dict.fromkeys(cells)), *options.shard)


def _cells_of_shard(cells: list[Cell], shard: int, shards: int) -> list[Cell]:
    """The cells of one model and runtime stay in one shard, since they share the loaded model."""
    all_groups = list(dict.fromkeys((cell.model, cell.runtime) for cell in cells))
    groups = set(all_groups[shard - 1 :: shards])
    return [cell for cell in cells if (cell.model, cell.runtime) in groups]


def _properties_for_runtime(runtime: str, ids: list[str]) -> list[str]:
    """An on-demand runtime skips the properties that need a kind it lacks, unless that leaves none."""
    if not installed_adapters()[runtime.partition("==")[0]].ADAPTER.on_demand:
        return ids
    provided = _loadable_kinds_of_runtime(runtime)
    usable = [id for id in ids if any(kind in provided for rule in properties()[id] for kind in rule.kinds)]
    return usable or ids


def _runtime_sort_key(runtime: str) -> tuple[bool, ...]:
    """`files` first, then the slowest runtimes, so that xdist's processes finish at about the same time."""
    kinds, adapter = _loadable_kinds_of_runtime(runtime), installed_adapters()[runtime].ADAPTER
    return (
        runtime != FILES_RUNTIME,
        not any(kind.is_server for kind in kinds),
        not any(kind.runs_model for kind in kinds),
        "transformers" not in adapter.requirements,  # importing these two takes seconds
        "torch" not in adapter.requirements,
        "tokenizers" not in adapter.requirements,
    )


def _loadable_kinds_of_runtime(runtime: str) -> list[type[Kind]]:
    module = installed_adapters()[runtime.partition("==")[0]]
    return [provider.provides for provider in functions_marked_with(module, "provides")]


def _cells_for_all_architectures(runtime: str, ids: list[str], options: Options) -> list[Cell]:
    """The cells of `tiny:all`: each architecture that the runtime lists, with the properties that run it.

    A runtime that lists none but has a converter gets those of transformers.
    """
    if Architectures in _loadable_kinds_of_runtime(runtime):
        lister, kinds = runtime, {kind for kind in KINDS.values() if kind.runs_model}
    elif runtime.partition("==")[0] in options.checkouts:
        lister, kinds = "transformers", {Port, Twin}
    else:
        return []
    with Session(options) as session:
        names = session.architectures(lister)
    ids = [id for id in ids if any(kind in kinds for rule in properties()[id] for kind in rule.kinds)]
    return [Cell(f"tiny:{name}", runtime, id) for name in names for id in ids]
