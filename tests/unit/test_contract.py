"""Adapters are validated against roles.py, and each exception is blamed on the right party."""

import urllib.error
from dataclasses import replace

import pytest

from llm_conformance.adapters import roles
from llm_conformance.adapters.errors import BadAdapter, CannotJudge, Raised, Unsupported, describe_exception
from llm_conformance.adapters.protocol import Url, functions_marked_with, operation, provides
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.workers.gaps import Gap, RuntimeRelease


def undecorated(loaded, input): ...


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: operation("tokenizer.encdoe"), "Did you mean 'tokenizer.encode'"),
        (lambda: operation(roles.Tokenizer.encode, parse=True), "Did you mean 'parses'"),
        (lambda: operation(roles.Tokenizer.encode, skips=True), "has no trait 'skips'"),
        (lambda: operation(roles.Tokenizer.encode, adds="BOS"), "is 'BOS'"),
        (lambda: operation(roles.Tokenizer.encode, refusals="too long"), "is 'too long'"),
        (lambda: operation(roles.Twin.cached)(undecorated), r"must take \(loaded, input, cache\)"),
        (lambda: operation(roles.Tokenizer.encode)(lambda text: []), "must take"),
        (
            lambda: operation(roles.Tokenizer.encode, replaces=undecorated)(undecorated),
            "not a tokenizer.encode operation",
        ),
        (lambda: provides("tokeniser"), "Did you mean 'tokenizer'"),
        (lambda: provides(roles.Tokenizer)(lambda model, context, reload=False: 0), "'reloaded'"),
    ],
)
def test_invalid_declaration_raises_a_specific_error(declare, message):
    with pytest.raises(BadAdapter, match=message):
        declare()


@pytest.mark.parametrize(
    ("name", "role"),
    [("tokenizer.encode", roles.Tokenizer.encode), ("twin.next_logits", roles.Twin.next_logits)],
)
def test_role_can_be_given_as_a_string(name, role):
    assert operation(name) == operation(role)


def test_every_role_is_implemented_by_an_adapter():
    adapters = installed_adapters().values()
    implemented = {
        function.operation.role
        for module in adapters
        for function in functions_marked_with(module, "operation")
    }
    assert implemented == set(roles.ROLES.values())


def raise_and_describe(error, in_our_code=False, **settings):
    try:
        raise error
    except Exception as caught:
        own_code = (__file__,) if in_our_code else ()
        return describe_exception(caught, own_code, **{"by_url": False} | settings)


def http_error(status):
    return urllib.error.HTTPError("http://127.0.0.1/", status, "", None, None)


@pytest.mark.parametrize(
    ("error", "settings", "blame"),
    [
        (KeyError(1), {}, "runtime"),
        (TypeError(), {}, "runtime"),
        (NotImplementedError(), {}, "runtime"),
        (TypeError(), {"in_our_code": True}, "adapter"),
        (NotImplementedError(), {"in_our_code": True}, "unsupported"),
        (ImportError(), {}, "installation"),
        (ConnectionRefusedError(), {}, "runtime"),  # a server that we started has died
        (ConnectionRefusedError(), {"by_url": True}, "access"),
        (http_error(401), {"by_url": True}, "access"),
        (http_error(429), {"by_url": True}, "access"),
        (http_error(500), {"by_url": True}, "runtime"),
    ],
)
def test_exception_is_blamed_on_the_right_party(error, settings, blame):
    assert raise_and_describe(error, **settings).blame == blame


def test_api_key_is_redacted_from_messages(monkeypatch):
    monkeypatch.setenv("KEY", "sesame")
    assert (
        raise_and_describe(ValueError("not sesame"), redact=Url("--url", "KEY").redact).message == "not $KEY"
    )


TESTED_RELEASE = RuntimeRelease(
    "toy 1", is_older_than_tested=False, gaps=[Gap("listed", shows="gap"), Gap("declared", "trim")]
)


@pytest.mark.parametrize(
    ("release", "message", "blame", "outcome"),
    [
        (TESTED_RELEASE, "gap", "runtime", Unsupported),
        (TESTED_RELEASE, "gap", "access", CannotJudge),
        (TESTED_RELEASE, "", "adapter", CannotJudge),
        (TESTED_RELEASE, "", "installation", CannotJudge),
        (TESTED_RELEASE, "", "unsupported", CannotJudge),
        (TESTED_RELEASE, "trim: its state is recurrent", "unsupported", Unsupported),
        (TESTED_RELEASE, "trim-past-window", "unsupported", CannotJudge),
        (replace(TESTED_RELEASE, gaps=None), "", "unsupported", Unsupported),
        (replace(TESTED_RELEASE, is_older_than_tested=True), "", "adapter", Unsupported),
    ],
)
def test_refusals_and_setup_errors_are_not_findings(release, message, blame, outcome):
    assert release.raise_unless_runtime_is_at_fault(Raised("Error", "", "runtime")) is None
    with pytest.raises(outcome):
        release.raise_unless_runtime_is_at_fault(Raised("Error", message, blame))
