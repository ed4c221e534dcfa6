"""A script under construction: its names, its data files, and the lines that set up its paths and values."""

import ast
import io
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy

from llm_conformance.fixtures.assets import Asset, BuiltFolder, FileInFolder, PackageFile, UserFiles
from llm_conformance.fixtures.hub import WEIGHT_FILES
from llm_conformance.harness.repro import ScriptError
from llm_conformance.harness.repro.code import dotted_name, rename
from llm_conformance.harness.repro.literals import assignment, literal
from llm_conformance.harness.repro.namespace import ScriptNamespace
from llm_conformance.harness.repro.origins import AssetOrigins, asset_key

MAX_INLINE_VALUE_LENGTH = 1000  # a longer value goes into a data file
MAX_INLINE_ARGUMENT_LENGTH = 40  # a longer scalar is assigned to a variable first
STANDARD_MODULES = ("os", "sys", "subprocess", "shutil", "json", "faulthandler", "socket")
VARIABLE_NAME_OVERRIDES = {"id": "token_id", "input": "input_value", "_": "unused"}


class ScriptDraft:
    def __init__(self, origins: AssetOrigins, weights: bool, prefix: str = "") -> None:
        """With `weights`, hub downloads include the checkpoint. Data file names start with `prefix`."""
        self.origins = origins
        self.namespace = ScriptNamespace(
            reserved=("HERE", "actual", "expected", "actual_row", "expected_row", "python")
        )
        self.setup: list[str] = []
        self.data: dict[str, bytes] = {}  # files that the script reads
        self.extra_requirements: list[str] = []  # packages that it needs but does not import
        self.env_expressions: dict[Any, str] = {}  # values to read from the environment, such as an API key
        self._weights, self._prefix = weights, prefix
        self._variables: dict[Any, str] = {}
        for module in STANDARD_MODULES:  # unused imports are removed at the end
            self.namespace.add_import(f"import {module}", module)
        self.namespace.add_import("from pathlib import Path", "Path")

    def source(self, main: list[str]) -> str:
        lines, here = "\n".join([*self.setup, *main, ""]), "Path(__file__).resolve().parent"
        uses = [node for node in ast.walk(ast.parse(lines)) if dotted_name(node) == "HERE"]
        return self.namespace.source(
            _define_here(lines, here) if len(uses) > 1 else rename(lines, {"HERE": here})
        )

    def new_variable(self, preferred: str) -> str:
        return self.namespace.unique_name(VARIABLE_NAME_OVERRIDES.get(preferred, preferred))

    def call(self, function: Any, positional: list[str], keywords: Mapping[str, Any]) -> str:
        if isinstance(function, partial):
            bound = [self.argument("value", value) for value in function.args]
            return self.call(function.func, bound + positional, {**function.keywords, **keywords})
        name, arguments = self.namespace.add_function(function), list(positional)
        for keyword, value in keywords.items():
            arguments.append(f"{keyword}={self.argument(keyword, value)}")
        return f"{name}({', '.join(arguments)})"

    def argument(self, name: str, value: Any) -> str:
        """Source for the value: a short literal, or a variable that is assigned in the setup lines."""
        if callable(value):
            return self.namespace.add_function(value)
        if isinstance(value, Asset):
            return self._asset_variable(name, value)
        if isinstance(value, str) and value in self.env_expressions:
            return self.env_expressions[value]
        if isinstance(value, str | int | float | None) and len(literal(value)) <= MAX_INLINE_ARGUMENT_LENGTH:
            return literal(value)
        key = (name, repr(value))
        if key not in self._variables:
            self._variables[key] = self.new_variable(name)
            self.setup.append(self.assign(self._variables[key], value))
        return self._variables[key]

    def assign(self, name: str, value: Any) -> str:
        text = assignment(name, value, partial(self._non_literal_source, name))
        if len(text) <= MAX_INLINE_VALUE_LENGTH or not _round_trips_as_json(value):
            return text
        self.data[file := f"{self._prefix}{name}.json"] = json.dumps(value).encode()
        return f'{name} = json.loads((HERE / "{file}").read_text())'

    def _non_literal_source(self, name: str, value: Any) -> str:
        if isinstance(value, numpy.ndarray):
            numpy.save(buffer := io.BytesIO(), value, allow_pickle=False)
            file = f"{self._prefix}{name}-{len(self.data) + 1}.npy"
            self.data[file] = buffer.getvalue()
            return f'{self.namespace.add_import("import numpy as np", "np")}.load(HERE / "{file}")'
        if callable(value):
            return self.namespace.add_function(value)
        if found := next((text for path, text in self.env_expressions.items() if path == value), None):
            return found
        raise ScriptError(
            f"the value of {name} is a {type(value).__name__}, which cannot be written as source"
        )

    def _asset_variable(self, name: str, asset: Asset) -> str:
        key = (asset_key(asset.parent), asset.name) if isinstance(asset, FileInFolder) else asset_key(asset)
        if key not in self._variables:
            expression = self.path(asset)
            self._variables[key] = self.new_variable(name)
            self.setup.append(f"{self._variables[key]} = {expression}")
        return self._variables[key]

    def path(self, asset: Asset) -> str:
        """An expression for the asset's path."""
        if isinstance(asset, BuiltFolder):
            return f'HERE / "{self.origins.folder(asset)}"'
        if isinstance(asset, FileInFolder):
            whole = (
                self._asset_variable("folder", asset.parent)
                if isinstance(asset.parent, UserFiles)
                else self.path(asset.parent)
            )
            return f"{whole} / {literal(asset.name)}"
        if asset not in self.origins.arguments:
            return f"Path({self._default_path_source(asset)})"
        index = self.origins.arguments.index(asset) + 1
        if asset in self.origins.required:
            return f"Path(sys.argv[{index}]).resolve(strict=True)"
        default, source = self._default_path_source(asset), self.new_variable("source")
        self.setup.append(f"{source} = sys.argv[{index}] if sys.argv[{index}:] else {default}")
        return f"Path({source}).resolve(strict=True)"

    def _default_path_source(self, asset: Asset) -> str:
        if isinstance(asset, PackageFile):
            self.extra_requirements.append(asset.distribution)
            find = self.namespace.add_import("from importlib.metadata import distribution", "distribution")
            return f"{find}({literal(asset.distribution)}).locate_file({literal(self.origins.label(asset))})"
        assert isinstance(asset, UserFiles)
        revision = f", revision={literal(asset.revision)}" if asset.revision else ""
        patterns = ["*.json", "*.jinja", "*.txt", "*.model"]
        if self._weights:
            patterns += WEIGHT_FILES
        download = self.namespace.add_import(
            "from huggingface_hub import snapshot_download", "snapshot_download"
        )
        files = self.argument("files", patterns)
        return f"{download}({literal(asset.hub_id)}{revision}, allow_patterns={files})"


def _define_here(lines: str, here: str) -> str:
    """Adds the definition of HERE at the top, below the first line if that is a comment."""
    first, _, rest = lines.partition("\n")
    return f"{first}\nHERE = {here}\n{rest}" if first.startswith("#") else f"HERE = {here}\n{lines}"


def _round_trips_as_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _round_trips_as_json(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_round_trips_as_json, value))
    return isinstance(value, str | int | float | None)
