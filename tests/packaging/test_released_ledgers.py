"""Ledgers that were written for an earlier release open whole, and mean the same."""

import re
import subprocess
import tomllib

import pytest
from fakes.models import write_model
from support import ROOT, TESTS

from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.ledger import read_ledger
from llm_conformance.harness.ledger.signatures import ExceptionText

LEDGERS = {"79ac62f": TESTS / "format_1/known.toml", "b560c57": TESTS / "format_1/known-b560c57.toml"}


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8")
    if done.returncode:
        pytest.skip("this checkout lacks the project's history")
    return done.stdout


def assert_opens_whole(file):
    """Returns the warnings."""
    warnings = []
    entries = read_ledger([file], warn=warnings.append)
    for entry, table in zip(entries, tomllib.loads(file.read_text("utf-8"))["known"], strict=True):
        signature, versions = table.pop("signature"), table.pop("versions")
        assert entry.versions == versions
        assert {key: getattr(entry, key) for key in table} == table
        assert {key: getattr(entry.signature, key) for key in signature} == signature
    return warnings


def test_a_ledger_with_every_documented_key():
    assert assert_opens_whole(LEDGERS["b560c57"]) == []


def test_a_ledger_of_the_first_release():
    """Some of its entries pair a signature with another kind of input, which is only a warning."""
    assert all(
        "never matches an input like its own" in each for each in assert_opens_whole(LEDGERS["79ac62f"])
    )


@pytest.mark.parametrize("release", LEDGERS)
def test_the_stored_ledger_has_all_that_the_manual_documented(release):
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
                key for each in tables if [each["signature"]["name"]] == names for key in each["signature"]
            }
            assert {"name", *re.findall(r"`(\w+)`", second)} <= used, names
        else:
            assert set(names) <= keys


@pytest.mark.parametrize(
    ("release", "folder"), [("79ac62f", "harness/known"), ("b560c57", "harness/ledger/known")]
)
def test_the_released_built_in_ledger_opens_as_a_users(release, folder, tmp_path):
    names = git("ls-tree", "--name-only", f"{release}:{folder}").split()
    assert len(names) >= 5
    for name in names:
        (tmp_path / name).write_text(git("show", f"{release}:{folder}/{name}"), "utf-8")
        assert assert_opens_whole(tmp_path / name) == []


def test_a_signature_without_the_newer_keys_is_as_wide_as_it_was(tmp_path):
    model = resolve(str(write_model(tmp_path / "model")))
    entries = {entry.id: entry for entry in read_ledger([LEDGERS["b560c57"]])}

    def matches(id, expected, actual):
        return entries[id].signature.for_model(model).matches(entries[id].input, expected, actual)

    def ids(text):
        return [vocabulary_of(model).byte_ids[byte] for byte in text.encode()]

    assert matches("text", "a", "anything")
    assert matches("text", "a", ExceptionText("KeyError: 1"))
    assert matches("node of a length", 100, 7)
    assert matches("node", {"content": "x <"}, {"content": "x and more"})
    assert matches("other_frame", ids("user: One"), ids("Any text around One"))
    assert not matches("other_frame", ids("user: One"), ids("user: Two"))
