"""An adapter is held to roles.py, and an exception is blamed on the right party."""

import urllib.error
from dataclasses import replace

import pytest

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import BadAdapter, CannotJudge, Raised, Unsupported, describe
from llm_conformance.adapters.protocol import Url, marked, operation, provides
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.workers.gaps import Gap, Release


def plain(loaded, input): ...


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: operation("tokenizer.encdoe"), "Did you mean 'tokenizer.encode'"),
        (lambda: operation(roles.Tokenizer.encode, parse=True), "Did you mean 'parses'"),
        (lambda: operation(roles.Tokenizer.encode, skips=True), "has no trait 'skips'"),
        (lambda: operation(roles.Tokenizer.encode, adds="BOS"), "is 'BOS'"),
        (lambda: operation(roles.Tokenizer.encode, refusals="too long"), "is 'too long'"),
        (lambda: operation(roles.Twin.cached)(plain), r"must take \(loaded, input, cache\)"),
        (lambda: operation(roles.Tokenizer.encode)(lambda text: []), "must take"),
        (lambda: operation(roles.Tokenizer.encode, replaces=plain)(plain), "no tokenizer.encode operation"),
        (lambda: provides("tokeniser"), "Did you mean 'tokenizer'"),
        (lambda: provides(roles.Tokenizer)(lambda model, context, reload=False: 0), "'reloaded'"),
    ],
)
def test_a_slip_is_an_error_that_names_it(declare, message):
    with pytest.raises(BadAdapter, match=message):
        declare()


@pytest.mark.parametrize(
    ("name", "role"),
    [("tokenizer.encode", roles.Tokenizer.encode), ("twin.next_logits", roles.Twin.next_logits)],
)
def test_a_string_names_a_role(name, role):
    assert operation(name) == operation(role)


def test_every_role_is_filled_by_an_adapter():
    declared = [each.operation for m in installed_adapters().values() for each in marked(m, "operation")]
    assert {each.role for each in declared} == set(roles.ROLES.values())


def described(error, ours=False, **settings):
    try:
        raise error
    except Exception as caught:
        return describe(caught, (__file__,) * ours, **{"by_url": False} | settings)


def http(status):
    return urllib.error.HTTPError("http://127.0.0.1/", status, "", None, None)


@pytest.mark.parametrize(
    ("error", "settings", "blame"),
    [
        (KeyError(1), {}, "runtime"),
        (TypeError(), {}, "runtime"),
        (NotImplementedError(), {}, "runtime"),
        (TypeError(), {"ours": True}, "adapter"),
        (NotImplementedError(), {"ours": True}, "unsupported"),
        (ImportError(), {}, "installation"),
        (ConnectionRefusedError(), {}, "runtime"),  # a server of our own has died
        (ConnectionRefusedError(), {"by_url": True}, "access"),
        (http(401), {"by_url": True}, "access"),
        (http(429), {"by_url": True}, "access"),
        (http(500), {"by_url": True}, "runtime"),
    ],
)
def test_whose_fault_an_exception_is(error, settings, blame):
    assert described(error, **settings).blame == blame


def test_a_key_is_taken_out_of_a_message(monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    assert described(ValueError("not sesame"), redact=Url("--url", "KEY").redact).message == "not $KEY"


TESTED = Release("toy 1", old=False, gaps=[Gap("listed", shows="gap"), Gap("declared", "trim")])


@pytest.mark.parametrize(
    ("release", "message", "blame", "outcome"),
    [
        (TESTED, "gap", "runtime", Unsupported),
        (TESTED, "gap", "access", CannotJudge),
        (TESTED, "", "adapter", CannotJudge),
        (TESTED, "", "installation", CannotJudge),
        (TESTED, "", "unsupported", CannotJudge),
        (TESTED, "trim: its state is recurrent", "unsupported", Unsupported),
        (TESTED, "trim-past-window", "unsupported", CannotJudge),
        (replace(TESTED, gaps=None), "", "unsupported", Unsupported),
        (replace(TESTED, old=True), "", "adapter", Unsupported),
    ],
)
def test_what_is_no_finding(release, message, blame, outcome):
    assert release.raise_unless_finding(Raised("Error", "", "runtime")) is None
    with pytest.raises(outcome):
        release.raise_unless_finding(Raised("Error", message, blame))
