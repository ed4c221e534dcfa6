"""mypy rejects wrongly typed operations and claims, and a property's access to the ledger or a version."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT

SOURCE = """\
from llm_conformance.adapters.protocol import operation
from llm_conformance.adapters.roles import Tokenizer
from llm_conformance.harness.api import Check, Loaded, Runtime

@operation(Tokenizer.encode, parses=True)
def right(loaded: object, text: str) -> list[int]: return []
@operation(Tokenizer.encode)  # wrong
def output(loaded: object, text: str) -> str: return ""
@operation(Tokenizer.decode)  # wrong
def input(loaded: object, text: str) -> str: return ""
operation(Tokenizer.encdoe)  # wrong
operation(Tokenizer.encode, parse=True)  # wrong
operation(Tokenizer.encode, adds="BOS")  # wrong

def a_property(check: Check, runtime: Runtime, tokenizer: Loaded) -> None:
    check.that("right", tokenizer.operations(Tokenizer.encode), str, warn=True)
    check.that("label", [], str, warns=True)  # wrong
    check.that("label", [], str, excuse=lambda _: True)  # wrong
    check.triage  # wrong
    check.options.no_known  # wrong
    check.options.baseline  # wrong
    runtime.version  # wrong
    runtime.gaps  # wrong
    tokenizer.runtime.release  # wrong
"""


def test_each_mistake_is_a_type_error(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "llm_conformance").symlink_to(ROOT)
    (tmp_path / "theirs.py").write_text(SOURCE)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--no-site-packages", "theirs.py"]
    environ = os.environ | {"MYPYPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environ, capture_output=True, text=True)
    wrong = {number for number, line in enumerate(SOURCE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"theirs.py:(\d+): error", done.stdout))) == wrong, done.stdout
