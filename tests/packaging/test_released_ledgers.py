"""Ledgers written for an earlier release load completely, and keep their meaning."""

import re
import subprocess
import tomllib

import pytest
from fakes.models import write_model
from support import ROOT, TESTS

from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.ledger import read_ledger
from llm_conformance.harness.ledger.signatures import ExceptionText

LEDGERS = {"79ac62f": TESTS / "format_1/known.toml", "b560c57": TESTS / "format_1/known-b560c57.toml"}


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if done.returncode:
        pytest.skip("this checkout lacks the project's history")
    return done.stdout


def assert_loads_completely(file):
    """Returns the warnings."""
    warnings = []
    entries = read_ledger([file], warn=warnings.append)
    for entry, table in zip(entries, tomllib.loads(file.read_text("utf-8"))["known"], strict=True):
        signature, versions = table.pop("signature"), table.pop("versions")
        assert entry.versions == versions
        assert {key: getattr(entry, key) for key in table} == table
        assert {key: getattr(entry.signature, key) for key in signature} == signature
    return warnings


def test_a_ledger_with_every_documented_key_loads():
    assert assert_loads_completely(LEDGERS["b560c57"]) == []


def test_a_ledger_of_the_first_release_loads():
    """Some of its entries pair a signature with another kind of input, which is only a warning."""
    assert all(
        "it expects another type of input" in warning
        for warning in assert_loads_completely(LEDGERS["79ac62f"])
    )


@pytest.mark.parametrize("release", LEDGERS)
def test_the_stored_ledger_uses_every_key_that_the_manual_documented(release):
    tables = tomllib.loads(LEDGERS["b560c57"].read_text("utf-8"))["known"]
    keys = {
        key for table in tables for key in (*table, *table.get("only_on", ()), *table.get("pinned_on", ()))
    }
    keys |= {key for table in tables for key in table["signature"]}
    rows = re.findall(r"^\| (`.*?) \|(.*?)\|(.*)", git("show", f"{release}:docs/ledger.md"), re.MULTILINE)
    assert len(rows) > 20
    for first, second, rest in rows:
        names = re.findall(r"`(\w+)`", first)
        if rest:  # a signature, with its keys in the second column
            used = {
                key for table in tables if [table["signature"]["name"]] == names for key in table["signature"]
            }
            assert {"name", *re.findall(r"`(\w+)`", second)} <= used, names
        else:
            assert set(names) <= keys


@pytest.mark.parametrize(
    ("release", "folder"), [("79ac62f", "harness/known"), ("b560c57", "harness/ledger/known")]
)
def test_the_released_built_in_ledger_loads_as_a_user_ledger(release, folder, tmp_path):
    names = git("ls-tree", "--name-only", f"{release}:{folder}").split()
    assert len(names) >= 5
    for name in names:
        (tmp_path / name).write_text(git("show", f"{release}:{folder}/{name}"), "utf-8")
        assert assert_loads_completely(tmp_path / name) == []


def test_a_signature_without_the_newer_keys_matches_what_it_used_to(tmp_path):
    model = resolve_model_argument(str(write_model(tmp_path / "model")))
    entries = {entry.id: entry for entry in read_ledger([LEDGERS["b560c57"]])}

    def matches(id, expected, actual):
        return entries[id].signature.for_model(model).matches(entries[id].input, expected, actual)

    def ids(text):
        return [vocabulary_of(model).token_id_by_byte[byte] for byte in text.encode()]

    assert matches("text", "a", "anything")
    assert matches("text", "a", ExceptionText("KeyError: 1"))
    assert matches("node of a length", 100, 7)
    assert matches("node", {"content": "x <"}, {"content": "x and more"})
    assert matches("other_frame", ids("user: One"), ids("Any text around One"))
    assert not matches("other_frame", ids("user: One"), ids("user: Two"))
