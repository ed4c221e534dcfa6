"""Triage reports each fault once, with its smallest input, and separates new faults from known ones.

The runtime here is a function in this process, which drops some letters from a text.
"""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from report_support import result
from support import SEEDED

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness.api import Given, Pipeline, Sweep, cut
from llm_conformance.harness.ledger import Entry
from llm_conformance.harness.ledger.signatures import signature_classes_by_name
from llm_conformance.harness.options import Options
from llm_conformance.harness.search.check import CellCheck
from llm_conformance.harness.search.run_cache import RunCache
from llm_conformance.reports.results import Outcomes

LETTERS = "uvwxyz"
TEXTS = st.lists(st.text(LETTERS, max_size=8), max_size=12, unique=True)
LETTER_SETS = st.sets(st.sampled_from(LETTERS), max_size=3)


def ledger_entry(pattern, input=None):
    signature = signature_classes_by_name()["rewrites"](pattern=pattern)
    return Entry(pattern, "toy", SpecifierSet(), "roundtrip.text", "text", input, signature, "It is lost.")


def dropping(letters):
    return lambda text: "".join(char for char in text if char not in letters)


def run_check(function, source, entries=()):
    runtime = SimpleNamespace(
        run=lambda _, steps, inputs, seconds: list(map(function, inputs)),
        raise_unless_runtime_is_at_fault=lambda _: None,
    )
    loaded = SimpleNamespace(
        runtime=runtime,
        kind=SimpleNamespace(has_vocabulary=False, is_server=False),
        load=SimpleNamespace(notes=(), memoize=False, variant="", concurrency=1),
    )
    pinned = [entry for entry in entries if entry.input is not None]
    listed = SimpleNamespace(
        pinned=pinned, entries_for_claim=lambda _: list(entries), note_if_logit_error_changed=lambda *_: None
    )
    with closing(RunCache()) as run_cache:
        check = CellCheck(
            result("pass", runtime="toy", outcomes=Outcomes()), Options(), run_cache, None, listed, []
        )
        check.that("text", Pipeline(loaded), str, source)
    return check


def sweep_of(texts, **settings):
    return Sweep(texts.copy, shrinker=cut, **settings)


def inputs(faults):
    return [fault.example.input for fault in faults]


@SEEDED
@given(TEXTS, LETTER_SETS, st.sampled_from([1, 3]))
def test_every_input_is_counted_and_every_failing_one_belongs_to_a_finding(texts, lost, pack):
    check = run_check(dropping(lost), sweep_of(texts, pack=pack))
    assert check.tally.judged == len(texts)
    assert check.tally.failed == sum(not lost.isdisjoint(text) for text in texts)
    assert sum(sum(fault.failure_count_by_pipeline.values()) for fault in check.triage.new) == sum(
        not lost.isdisjoint(text) for text in texts
    )
    assert set(inputs(check.triage.new)) <= lost


@SEEDED
@given(TEXTS, LETTER_SETS, LETTER_SETS)
def test_listed_faults_are_known_and_all_others_are_new(texts, lost, listed):
    check = run_check(
        dropping(lost), sweep_of(texts), [ledger_entry(letter, letter) for letter in sorted(listed)]
    )
    unlisted = (lost - listed) & set("".join(texts))
    assert bool(check.triage.new) == bool(unlisted)
    assert set(inputs(check.triage.new)) <= unlisted
    assert {entry.id for entry in check.triage.known} == lost & listed
    assert {entry.id for entry in check.stale} == listed - lost


def test_a_fault_is_not_fixed_while_one_of_its_symptoms_occurs():
    symptoms = [replace(ledger_entry(letter, letter), id="loses-letters") for letter in "uv"]
    assert run_check(dropping("u"), sweep_of([]), symptoms).stale == []
    assert run_check(dropping(""), sweep_of([]), symptoms).stale == symptoms


@SEEDED
@given(TEXTS, st.sampled_from(LETTERS))
def test_an_entry_without_a_pinned_input_is_matched_by_the_search(texts, letter):
    check = run_check(dropping(letter), sweep_of(texts), [ledger_entry(letter)])
    assert (check.triage.new, inputs(check.triage.known.values())) == (
        [],
        [letter] if letter in "".join(texts) else [],
    )


def test_a_new_fault_does_not_shrink_into_a_known_one():
    def runtime(text):
        return text.replace("uv", "").replace("uwv", "")

    check = run_check(runtime, sweep_of(["xuwvx"]), [ledger_entry("uv")])
    assert (inputs(check.triage.new), check.triage.known) == (["uwv"], {})


def test_shrinking_keeps_the_kind_of_failure():
    def runtime(text):
        return Raised("KeyError", text) if "uv" in text else text.replace("u", "")

    check = run_check(runtime, sweep_of(["xuvx", "xux"]))
    found = [(fault.example.kind, fault.example.input) for fault in check.triage.new]
    assert found == [("raises KeyError", "uv"), ("drops text", "u")]


def test_given_inputs_are_not_shrunk():
    assert inputs(run_check(dropping(".!"), Given(["x.", "v", "!y", "y."])).triage.new) == ["x.", "!y"]
