"""The script of each ledger entry exits 1, from its zip and without this project.

They take half an hour and install other releases, so they are marked `nightly`, but for one on each runtime's
tokenizer, cache and server.
"""

import ast
import os
import pickle
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import support
from folders.quirks import quirks
from folders.templates import PUBLISHED, on_qwen3

from llm_conformance.adapters.errors import Missing
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.facts import has_facts
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.environments import releases
from llm_conformance.harness.ledger import BUILT_IN, read_ledger
from llm_conformance.harness.options import Effort
from llm_conformance.harness.repro import script
from llm_conformance.harness.repro.bundle import write_bundle
from llm_conformance.harness.repro.trial_run import run_script
from llm_conformance.harness.run import session as session_module
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.search.trial import Trials

FAMILIES = [
    f"{publisher}/{folder.name}"
    for publisher in ("Qwen", "openai", "deepseek-ai", "google", "mistralai", "meta-llama", "moonshotai")
    for folder in sorted(support.SHARED.glob(f"models/{publisher}/*"))
]


def runtime_of(entry):
    """What is installed, or else the first release of the entry's range."""
    adapter = installed_adapters()[entry.runtime].ADAPTER
    if releases.within(adapter, [releases.tested(adapter) or "0"], entry.versions):
        return entry.runtime
    [first] = [bound.version for bound in entry.versions if bound.operator == ">="]
    return f"{entry.runtime}=={first}"


ENTRIES = sorted(read_ledger(BUILT_IN), key=runtime_of)
# The last of each wins: one that needs no particular model.
SAMPLE = {
    (entry.runtime, entry.property.startswith("serve"), entry.property.startswith("cache")): entry
    for entry in sorted(ENTRIES, key=lambda e: not (e.only_on or e.model_type))
    if runtime_of(entry) == entry.runtime and not entry.property.startswith("tools")
}.values()

# Python runs this before a script. It hides the project, and keeps what the script called `actual`.
SITECUSTOMIZE = """
import atexit, gc, os, pickle, sys

gc.set_threshold(50_000)  # imports are most of these scripts' time
if sys.orig_argv[1].endswith(("repro.py", "make_model.py")):
    sys.modules["llm_conformance"] = None
if sys.orig_argv[1] == "repro.py":
    @atexit.register
    def keep(main=vars(sys.modules["__main__"])):
        with open(os.environ["KEEP_ACTUAL"], "wb") as file:
            pickle.dump(main.get("actual"), file)
"""


class Finder:
    """Finds each entry's case by judging cells on their pinned inputs alone."""

    def __init__(self, session, patch):
        self.session = session
        self.cases = {}
        self.results = {}
        names = PUBLISHED * support.SHARED.is_dir()
        self.templates = [str(on_qwen3(session.options.out / "models" / name, name)) for name in names]
        self.quirks = quirks(session.options.out / "quirks")
        patch.setattr(Trials, "search", lambda *_: iter(()))
        patch.setattr(session_module, "write_bundle", self.write_bundle)

    def write_bundle(self, case, out):
        if not case.finding.known:
            return None
        key = case.finding.known["id"], case.runtime.adapter.name, case.property, case.finding.claim
        self.cases.setdefault(key, []).append(case)
        return write_bundle(case, out)

    def case_of(self, entry):
        """The case, or why there is none: a reason to skip, or the results of the cells that were tried."""
        if entry.claim == "growth":
            return "its verdict is a measured time, on which no test may depend"
        self.session.keep_only(spec := runtime_of(entry), "files")
        try:
            version = (runtime := self.session.runtime(spec)).version
        except Missing as reason:
            return str(reason)
        tried, unreachable = [], []
        pinned = entry.pinned_on.get("model_type") if isinstance(entry.pinned_on, dict) else None
        types = entry.model_type or (pinned if isinstance(pinned, list) else ["llama"])
        tiny = [f"tiny:{name}" for name in types]
        for name in (
            [*tiny, *PROFILES]
            if entry.property.startswith("cache")
            else [*PROFILES, *tiny, *FAMILIES, *self.templates, *self.quirks]
        ):
            try:
                model = self.session.model(name)
            except Unreachable:
                unreachable.append(name)
                continue
            if entry.applies(runtime, model) and has_facts(model, entry.pinned_on):
                cell = Cell(name, spec, entry.property)
                if cell not in self.results:
                    self.results[cell] = self.session.judge(cell)
                signature = entry.signature.for_model(model)
                for case in self.cases.get((entry.id, entry.runtime, entry.property, entry.claim), []):
                    if replace(entry, signature=signature).matches(case.failure):
                        return case
                tried.append(self.results[cell])
        if unreachable:
            return f"it may need {' or '.join(unreachable)}, which cannot be fetched"
        return tried or f"it applies to no profile or shared model on {entry.runtime} {version}"


def run_from_zip(case, out, kept):
    with zipfile.ZipFile(out / f"{case.finding.repro}.zip") as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    environ = {"KEEP_ACTUAL": str(kept)}
    if program := case.runtime.environment.program:
        environ[script.program_variable(case)] = str(program)
    outcome = run_script(
        files, case.runtime.environment.python, case.finding.repro_arguments, environ, seconds=600
    )
    return files, outcome, pickle.loads(kept.read_bytes()) if kept.exists() else None


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """For each selected entry, its case and its script's run. Scripts run while later cases are found."""
    folder = tmp_path_factory.mktemp("repros")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    items = [item for item in request.session.items if "runs" in getattr(item, "fixturenames", ())]
    found = {}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        with support.session(out=folder, effort=Effort.DEFAULT) as session:
            finder = Finder(session, patch)
            for entry in [item.callspec.params["entry"] for item in items]:
                case = finder.case_of(entry)
                ready = not isinstance(case, str | list) and case.finding.repro
                kept = folder / f"{len(found)}.pickle"
                found[entry] = case, ready and pool.submit(run_from_zip, case, folder, kept)
    return found


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(
            each, id=f"{each.id}-{each.runtime}", marks=[] if each in SAMPLE else pytest.mark.nightly
        )
        for each in ENTRIES
    ],
)
def test_script_exits_1_for_the_stated_reason(entry, runs):
    case, run = runs[entry]
    if isinstance(case, str):
        pytest.skip(case)
    assert not isinstance(case, list), f"the pinned input did not fail: {case}"
    assert run, case.finding.repro_note
    files, outcome, actual = run.result()

    assert outcome.shows(case.failure.raised), outcome.output
    if not case.failure.raised:
        assert alike(actual, case.failure.actual), outcome.output
        assert "expected:" in outcome.output

    for name in files:
        if name.endswith((".py", ".txt", "case.json")):
            for private in (support.ROOT, support.SHARED, sys.prefix, Path.home() / ".cache"):
                assert str(private).encode() not in files[name]
        if name.endswith(".py"):
            source = files[name].decode("utf-8" if name == "make_model.py" else "ascii")
            ast.parse(source, feature_version=(3, 9))
            assert not any(word in source for word in ("import llm_conformance", "pytest", "hypothesis"))
    assert not any(word in files["repro.py"] for word in (b"llm_conformance", b"excepthook"))


def alike(ours, theirs):
    """Equal, but for rounding, and for the tuples that a worker's JSON turns into lists."""
    if isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(alike(ours[key], theirs[key]) for key in theirs)
    if isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(alike, ours, theirs))
    if isinstance(theirs, float | numpy.ndarray):
        return numpy.allclose(ours, theirs, atol=1e-3, equal_nan=True)
    return ours == theirs
