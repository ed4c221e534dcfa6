"""A script while it is written: its names, and the lines that set up its files and values."""

import ast
import io
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy

from llm_conformance.fixtures.assets import Asset, Built, Packaged, Part, Theirs
from llm_conformance.fixtures.hub import WEIGHTS
from llm_conformance.harness.repro import NoScript
from llm_conformance.harness.repro.code import dotted, rename
from llm_conformance.harness.repro.library import Library
from llm_conformance.harness.repro.literals import assignment, literal
from llm_conformance.harness.repro.origins import Origins, identity

MOST_CHARACTERS = 1000  # a longer value goes into a data file
SHORT = 40  # a scalar up to this length is written in the call that takes it
STANDARD = ("os", "sys", "subprocess", "shutil", "json", "faulthandler", "socket")
RENAMED = {"id": "token_id", "input": "given", "_": "nothing"}


class Draft:
    def __init__(self, origins: Origins, weights: bool, prefix: str = "") -> None:
        """With `weights`, a download from the hub includes the checkpoint. Data files get the `prefix`."""
        self.origins = origins
        self.library = Library(reserved=("HERE", "actual", "expected", "got", "right", "python"))
        self.setup: list[str] = []
        self.data: dict[str, bytes] = {}  # files that the script reads
        self.needs: list[str] = []  # distributions that it uses without importing them
        self.aliases: dict[Any, str] = {}  # expressions for a program's path and a server's key
        self._weights, self._prefix = weights, prefix
        self._variables: dict[Any, str] = {}
        for module in STANDARD:  # those that go unused are dropped at the end
            self.library.imported(f"import {module}", module)
        self.library.imported("from pathlib import Path", "Path")

    def source(self, main: list[str]) -> str:
        lines, here = "\n".join([*self.setup, *main, ""]), "Path(__file__).resolve().parent"
        uses = [node for node in ast.walk(ast.parse(lines)) if dotted(node) == "HERE"]
        return self.library.source(_with_here(lines, here) if uses[1:] else rename(lines, {"HERE": here}))

    def name(self, wanted: str) -> str:
        return self.library.fresh(RENAMED.get(wanted, wanted))

    def call(self, function: Any, positional: list[str], keywords: Mapping[str, Any]) -> str:
        if isinstance(function, partial):
            given = [self.argument("value", value) for value in function.args]
            return self.call(function.func, given + positional, {**function.keywords, **keywords})
        name, arguments = self.library.function(function), list(positional)
        for keyword, value in keywords.items():
            arguments.append(f"{keyword}={self.argument(keyword, value)}")
        return f"{name}({', '.join(arguments)})"

    def argument(self, name: str, value: Any) -> str:
        """A short literal, or a variable that the setup gives this value."""
        if callable(value):
            return self.library.function(value)
        if isinstance(value, Asset):
            return self._asset(name, value)
        if isinstance(value, str) and value in self.aliases:
            return self.aliases[value]
        if isinstance(value, str | int | float | None) and len(literal(value)) <= SHORT:
            return literal(value)
        key = (name, repr(value))
        if key not in self._variables:
            self._variables[key] = self.name(name)
            self.setup.append(self.assign(self._variables[key], value))
        return self._variables[key]

    def assign(self, name: str, value: Any) -> str:
        text = assignment(name, value, partial(self._other, name))
        if len(text) <= MOST_CHARACTERS or not _survives_json(value):
            return text
        self.data[file := f"{self._prefix}{name}.json"] = json.dumps(value).encode()
        return f'{name} = json.loads((HERE / "{file}").read_text())'

    def _other(self, name: str, value: Any) -> str:
        if isinstance(value, numpy.ndarray):
            numpy.save(buffer := io.BytesIO(), value, allow_pickle=False)
            file = f"{self._prefix}{name}-{len(self.data) + 1}.npy"
            self.data[file] = buffer.getvalue()
            return f'{self.library.imported("import numpy as np", "np")}.load(HERE / "{file}")'
        if callable(value):
            return self.library.function(value)
        if found := next((text for path, text in self.aliases.items() if path == value), None):
            return found
        raise NoScript(f"a script cannot hold {name}, which is a {type(value).__name__} and no asset")

    def _asset(self, name: str, asset: Asset) -> str:
        key = (identity(asset.whole), asset.name) if isinstance(asset, Part) else identity(asset)
        if key not in self._variables:
            expression = self.path(asset)
            self._variables[key] = self.name(name)
            self.setup.append(f"{self._variables[key]} = {expression}")
        return self._variables[key]

    def path(self, asset: Asset) -> str:
        """An expression for the asset's path."""
        if isinstance(asset, Built):
            return f'HERE / "{self.origins.folder(asset)}"'
        if isinstance(asset, Part):
            whole = (
                self._asset("folder", asset.whole)
                if isinstance(asset.whole, Theirs)
                else self.path(asset.whole)
            )
            return f"{whole} / {literal(asset.name)}"
        if asset not in self.origins.arguments:
            return f"Path({self._default(asset)})"
        index = self.origins.arguments.index(asset) + 1
        if asset in self.origins.required:
            return f"Path(sys.argv[{index}]).resolve(strict=True)"
        default, source = self._default(asset), self.name("source")
        self.setup.append(f"{source} = sys.argv[{index}] if sys.argv[{index}:] else {default}")
        return f"Path({source}).resolve(strict=True)"

    def _default(self, asset: Asset) -> str:
        if isinstance(asset, Packaged):
            self.needs.append(asset.distribution)
            find = self.library.imported("from importlib.metadata import distribution", "distribution")
            return f"{find}({literal(asset.distribution)}).locate_file({literal(self.origins.label(asset))})"
        assert isinstance(asset, Theirs)
        revision = f", revision={literal(asset.revision)}" if asset.revision else ""
        patterns = ["*.json", "*.jinja", "*.txt", "*.model"] + WEIGHTS * self._weights
        download = self.library.imported("from huggingface_hub import snapshot_download", "snapshot_download")
        files = self.argument("files", patterns)
        return f"{download}({literal(asset.hub_id)}{revision}, allow_patterns={files})"


def _with_here(lines: str, here: str) -> str:
    """It follows a comment that the lines begin with."""
    first, _, rest = lines.partition("\n")
    return f"{first}\nHERE = {here}\n{rest}" if first.startswith("#") else f"HERE = {here}\n{lines}"


def _survives_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _survives_json(each) for key, each in value.items())
    if isinstance(value, list):
        return all(map(_survives_json, value))
    return isinstance(value, str | int | float | None)
