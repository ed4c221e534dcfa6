"""Discovery finds every rule, operation and signature in the source code, whichever folder it is in."""

import ast
import importlib
import subprocess
import sys

from support import ROOT

from llm_conformance.adapters.protocol import functions_marked_with
from llm_conformance.adapters.registry import default_runtimes, installed_adapters
from llm_conformance.fixtures.assets import package_source_hash
from llm_conformance.harness.ledger import BUILT_IN_LEDGERS
from llm_conformance.harness.ledger.signatures import signature_classes_by_name
from llm_conformance.harness.rules import properties


def definitions(folder):
    for file in (ROOT / folder).rglob("*.py"):
        module = ".".join(["llm_conformance", *file.relative_to(ROOT).with_suffix("").parts])
        yield from ((module.removesuffix(".__init__"), node) for node in ast.parse(file.read_bytes()).body)


def decorated(folder, *decorators):
    return {
        (module, node.name)
        for module, node in definitions(folder)
        for decorator in getattr(node, "decorator_list", [])
        if ast.unparse(decorator).partition("(")[0] in decorators
    }


def qualified_names(functions):
    return {(function.__module__, function.__name__) for function in functions}


def test_every_rule_is_found():
    found = qualified_names(rule.function for rules in properties().values() for rule in rules)
    assert found == decorated("suites", "rule", "file_rule", "base_rule")
    assert found == {
        (module, node.name)
        for module, node in definitions("suites")
        if getattr(node, "name", "")[:5] == "test_"
    }


def test_every_operation_and_provider_is_found():
    for mark in ("operation", "provides"):
        found = qualified_names(
            function
            for module in installed_adapters().values()
            for function in functions_marked_with(module, mark)
        )
        assert found == decorated("adapters", mark)


def test_every_signature_and_ledger_file_is_found():
    sources = "".join(file.read_text() for file in (ROOT / "harness/ledger/signatures").rglob("*.py"))
    assert len(signature_classes_by_name()) == sources.count('\n    name = "')
    ledgers = [file for file in (ROOT / "harness").rglob("*.toml") if "[[known]]" in file.read_text()]
    assert sorted(file.name for file in ledgers) == sorted(file.name for file in BUILT_IN_LEDGERS)


def test_pytest_collects_every_cell():
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "llama32"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    cells = [f"llama32 on {runtime}::{id}" for runtime in default_runtimes() for id in properties()]
    assert sorted(line for line in lines if "::" in line) == sorted(cells)


def test_an_adapters_operations_and_digest_include_nested_packages(tmp_path, monkeypatch):
    (deep := tmp_path / "nested/one/two").mkdir(parents=True)
    header = "from llm_conformance.adapters.protocol import *\n"
    (tmp_path / "nested/__init__.py").write_text(header + "ADAPTER = Adapter('nested', '')")
    for folder in (deep, deep.parent):
        (folder / "__init__.py").touch()
    (deep / "three.py").write_text(header + "@operation('tokenizer.encode')\ndef encode(loaded, text): ...")
    monkeypatch.syspath_prepend(tmp_path)
    assert qualified_names(functions_marked_with(importlib.import_module("nested"), "operation")) == {
        ("nested.one.two.three", "encode")
    }

    before = package_source_hash.__wrapped__("nested")
    (deep / "data.toml").write_text("a = 1")
    assert package_source_hash.__wrapped__("nested") != before
