"""The repro script of each ledger entry exits 1, and 0 on a release with the fix, without this project.

Running them all takes an hour and installs other releases, so they are marked `nightly`, except for one
each for every runtime's tokenizer and cache, and one for llama-server.
"""

import ast
import os
import pickle
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from pathlib import Path

import numpy
import pytest
import support
from folders.quirks import write_quirky_models
from folders.templates import PUBLISHED_TEMPLATES, link_qwen3_with_template

from llm_conformance.adapters.errors import CannotJudge, Missing
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.errors import Unreachable
from llm_conformance.fixtures.facts import model_has_facts
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.environments import releases
from llm_conformance.harness.ledger import BUILT_IN_LEDGERS, read_ledger
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.repro import script
from llm_conformance.harness.repro.bundle import write_bundle
from llm_conformance.harness.repro.trial_run import run_script
from llm_conformance.harness.rules import properties
from llm_conformance.harness.run import session as session_module
from llm_conformance.harness.run.cell import Cell
from llm_conformance.harness.search.trial import Trials
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.suites.model.ports import PORT_CLAIMS

FAMILIES = [
    f"{publisher}/{folder.name}"
    for publisher in ("Qwen", "openai", "deepseek-ai", "google", "mistralai", "meta-llama", "moonshotai")
    for folder in sorted(support.SHARED.glob(f"models/{publisher}/*"))
]
CHECKOUT_BUILDS = {name: path / "build/bin/llama-server" for name, path in support.LLAMA_CPP_CHECKOUT.items()}


def runtime_spec_for(entry):
    """The installed runtime, or else the first release in the entry's version range."""
    adapter = installed_adapters()[entry.runtime].ADAPTER
    if releases.version_is_in_range(adapter, [releases.tested_version(adapter) or "0"], entry.versions):
        return entry.runtime
    [first] = [bound.version for bound in entry.versions if bound.operator == ">="]
    return f"{entry.runtime}=={first}"


def needs_real_model(entry):
    """test_real_model.py runs the scripts of such claims."""
    rules = [rule for rule in properties()[entry.property] if entry.claim in rule.inputs]
    return bool(rules) and all(rule.real_model for rule in rules)


ENTRIES = sorted(filterfalse(needs_real_model, read_ledger(BUILT_IN_LEDGERS)), key=runtime_spec_for)
# The last entry for each key wins, and entries that need no particular model sort last.
SAMPLE = {
    (entry.runtime, entry.property.startswith("serve"), entry.property.startswith("cache")): entry
    for entry in sorted(ENTRIES, key=lambda entry: not (entry.only_on or entry.model_type))
    if runtime_spec_for(entry) == entry.runtime
    and not entry.property.startswith("tools")
    and (entry.runtime == "llama.cpp" or not entry.property.startswith("serve"))
}.values()

# Python runs this before each script. It hides this project, and saves the script's variable `actual`.
SITECUSTOMIZE = """
import atexit, gc, os, pickle, sys

gc.set_threshold(50_000)  # imports take most of these scripts' time
if sys.orig_argv[1].endswith(("repro.py", "make_model.py")):
    sys.modules["llm_conformance"] = None
if sys.orig_argv[1] == "repro.py":
    @atexit.register
    def keep(main=vars(sys.modules["__main__"])):
        with open(os.environ["KEEP_ACTUAL"], "wb") as file:
            pickle.dump(main.get("actual"), file)
"""


def model_types_of(entry):
    """The architectures that an entry names, starting with those on which its pinned input fails."""
    types = []
    for facts in (entry.pinned_on, {"model_type": entry.model_type}, entry.only_on):
        for alternative in facts if isinstance(facts, list) else [facts]:
            named = alternative.get("model_type", [])
            types += [named] if isinstance(named, str) else named
    return list(dict.fromkeys(types))


class CaseFinder:
    """Finds each entry's case by running cells on the ledger's inputs only."""

    def __init__(self, session, checkout_session, patch):
        self.session, self.checkout_session = session, checkout_session
        self.cases = {}
        self.results = {}
        names = PUBLISHED_TEMPLATES if support.SHARED.is_dir() else []
        self.templates = [
            str(link_qwen3_with_template(session.options.out / "models" / name, name)) for name in names
        ]
        self.quirks = write_quirky_models(session.options.out / "quirks")
        patch.setattr(Trials, "search", lambda *_: iter(()))
        patch.setattr(session_module, "write_bundle", self.write_bundle)

    def write_bundle(self, case, out):
        if not case.finding.known:
            return None
        key = case.finding.known["id"], case.runtime.adapter.name, case.property, case.finding.claim
        self.cases.setdefault(key, []).append(case)
        return write_bundle(case, out)

    def case_of(self, entry):
        """The case, or a string with a reason to skip, or a list of results in which it did not fail."""
        if entry.claim == "growth":
            return "the result depends on timing, which would make this test flaky"
        spec = runtime_spec_for(entry)
        is_unpackaged, is_port = ".dev" in spec, entry.claim in PORT_CLAIMS
        if entry.runtime != "llama.cpp" or not (is_unpackaged or is_port):
            return self.case_in(self.session, spec, entry)
        if not CHECKOUT_BUILDS:
            return support.NO_CHECKOUT
        results = [] if is_unpackaged else self.case_in(self.session, spec, entry)
        if isinstance(results, list) and all(result.status == "unsupported" for result in results):
            return self.case_in(self.checkout_session, entry.runtime, entry)  # the packaged build is too old
        return results

    def case_in(self, session, spec, entry):
        session.close_runtimes_except(spec, "files")
        try:
            version = (runtime := session.runtime(spec)).version
        except Missing as reason:
            return str(reason)
        tried, unreachable = [], []
        tiny = [f"tiny:{name}" for name in model_types_of(entry) or ["llama"]]
        for name in (
            [*tiny, *PROFILES]
            if entry.property.startswith("cache")
            else [*PROFILES, *tiny, *FAMILIES, *self.templates, *self.quirks]
        ):
            try:
                model = session.model(name)
            except Unreachable:
                unreachable.append(name)
                continue
            if entry.applies(runtime, model) and model_has_facts(model, entry.pinned_on):
                cell = Cell(name, spec, entry.property)
                if (cell, version) not in self.results:
                    self.results[cell, version] = session.judge(cell)
                signature = entry.signature.for_model(model)
                for case in self.cases.get((entry.id, entry.runtime, entry.property, entry.claim), []):
                    if replace(entry, signature=signature).matches(case.failure):
                        return case
                tried.append(self.results[cell, version])
        if unreachable:
            return f"it may need {' or '.join(unreachable)}, which cannot be fetched"
        return tried or f"it applies to no profile or shared model on {entry.runtime} {version}"


def run_from_zip(case, out, actual_file, environment):
    with zipfile.ZipFile(out / f"{case.finding.repro}.zip") as archive:
        files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    environ = {"KEEP_ACTUAL": str(actual_file)}
    if program := environment.program:
        environ[script.program_variable(case)] = str(program)
    outcome = run_script(files, environment.python, case.finding.repro_arguments, environ, seconds=600)
    return files, outcome, pickle.loads(actual_file.read_bytes()) if actual_file.exists() else None


def fixed_release_of(entry, options):
    """The release that ends the entry's version range, or for llama.cpp the checkout's build."""
    module = installed_adapters()[entry.runtime]
    [version] = upper_bounds(entry)
    runtime = Runtime(module, None if entry.runtime in options.programs else version, options)
    try:
        assert not releases.version_is_in_range(module.ADAPTER, runtime.versions, entry.versions)
        return runtime.environment
    finally:
        runtime.close()


def upper_bounds(entry):
    return [bound.version for bound in entry.versions if bound.operator == "<"]


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Maps each selected entry to its case and its script's run. Scripts run while more cases are found."""
    folder = tmp_path_factory.mktemp("repros")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    items = [item for item in request.session.items if "runs" in getattr(item, "fixturenames", ())]
    found = {}
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        if not any(item.get_closest_marker("nightly") for item in items):
            patch.setattr("llm_conformance.harness.repro.server.public_server.public_model", lambda: None)
        start = partial(
            support.session, out=folder, effort=Effort.DEFAULT, checkouts=support.LLAMA_CPP_CHECKOUT
        )
        with start() as session, start(programs=CHECKOUT_BUILDS) as checkout_session:
            finder = CaseFinder(session, checkout_session, patch)
            for entry in dict.fromkeys(item.callspec.params["entry"] for item in items):
                case = finder.case_of(entry)
                ready = not isinstance(case, str | list) and case.finding.repro
                actual_file = folder / f"{len(found)}.pickle"
                run = ready and partial(run_from_zip, case, folder, actual_file)
                found[entry] = case, run and pool.submit(run, case.runtime.environment), run
    return found


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(
            entry, id=f"{entry.id}-{entry.runtime}", marks=[] if entry in SAMPLE else pytest.mark.nightly
        )
        for entry in ENTRIES
    ],
)
def test_script_exits_1_for_the_stated_reason(entry, runs):
    case, run, _ = runs[entry]
    if isinstance(case, str):
        pytest.skip(case)
    assert not isinstance(case, list), f"the pinned input did not fail: {case}"
    assert run, case.finding.repro_note
    files, outcome, actual = run.result()

    assert outcome.reproduces(case.failure.raised), outcome.output
    if not case.failure.raised:
        # Only a script that is made from the adapter's own source computes the very same value.
        if is_made_from_adapter_source(case, files):
            assert approximately_equal(actual, case.failure.actual), outcome.output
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


@pytest.mark.nightly
@pytest.mark.parametrize(
    "entry", list(filter(upper_bounds, ENTRIES)), ids=lambda entry: f"{entry.id}-{entry.runtime}"
)
def test_script_exits_0_on_the_fixed_release(entry, runs):
    case, _, run_in = runs[entry]
    if isinstance(case, str):
        pytest.skip(case)
    try:
        environment = fixed_release_of(
            entry, Options(checkouts=support.LLAMA_CPP_CHECKOUT, programs=CHECKOUT_BUILDS)
        )
    except (CannotJudge, Missing) as reason:
        pytest.skip(str(reason))
    _, outcome, _ = run_in(environment)
    assert outcome.status == 0, outcome.output


def is_made_from_adapter_source(case, files):
    generic = script.repro_script(case, script.asset_origins_of(case), "").files["repro.py"]
    return generic.partition(b"# /// script")[2] == files["repro.py"].partition(b"# /// script")[2]


def approximately_equal(from_script, from_worker):
    """Equal except for rounding, and for tuples, which a worker's JSON turns into lists."""
    if isinstance(from_worker, dict):
        return from_script.keys() == from_worker.keys() and all(
            approximately_equal(from_script[key], from_worker[key]) for key in from_worker
        )
    if isinstance(from_worker, list):
        return len(from_script) == len(from_worker) and all(
            map(approximately_equal, from_script, from_worker)
        )
    if isinstance(from_worker, float | numpy.ndarray):
        return numpy.allclose(from_script, from_worker, atol=1e-3, equal_nan=True)
    return from_script == from_worker
