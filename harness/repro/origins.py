"""How a bundle's scripts get each file again: from an argument, the hub, a package, or the bundle."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llm_conformance.fixtures.assets import Asset, Built, Packaged, Part, Theirs
from llm_conformance.reports.merge import MADE


class Origins:
    def __init__(self, values: Iterable[Any]) -> None:
        """`values` are all the arguments of the script's calls."""
        self.direct = _distinct(_whole(value) for value in values if isinstance(value, Asset))
        self.every = _distinct(each for asset in self.direct for each in _with_ingredients(asset))
        built = [asset for asset in self.every if isinstance(asset, Built)]
        self.riding = [asset for asset in built if asset.rides_along]
        self.made = [asset for asset in built if not asset.rides_along]
        theirs = [asset for asset in self.every if isinstance(asset, Theirs)]
        # Positional arguments: first those that only the reader can supply, then those with a default.
        self.required: list[Asset] = [asset for asset in theirs if not asset.hub_id]
        self.arguments: list[Asset] = [*self.required, *[asset for asset in theirs if asset.hub_id]]
        self.arguments += [asset for asset in self.direct if isinstance(asset, Packaged)]

    @property
    def made_from_arguments(self) -> bool:
        return any(isinstance(each, Theirs) for asset in self.made for each in _with_ingredients(asset))

    def folder(self, asset: Built) -> str:
        """Where a built folder is, within the bundle."""
        peers = self.riding if asset.rides_along else self.made
        number = [peer.digest for peer in peers].index(asset.digest) + 1
        name = "model" if number == 1 else f"model-{number}"
        return name if asset.rides_along else f"{MADE}/{name}"

    def label(self, asset: Asset) -> str:
        """An asset's name for a reader, with nothing of this machine in it."""
        if isinstance(asset, Built):
            return self.folder(asset)
        if isinstance(asset, Part):
            return f"{self.label(asset.whole)}/{asset.name}"
        if isinstance(asset, Packaged):
            return f"{asset.package}/{asset.resource}"
        assert isinstance(asset, Theirs)
        return asset.hub_id or self.placeholder(asset)

    def placeholder(self, asset: Asset) -> str:
        """An argument's name in a usage line."""
        if isinstance(asset, Theirs) and asset.is_base:
            return "BASE_FOLDER" if asset.path.is_dir() else "BASE_GGUF"
        if asset.path.is_dir():
            return "MODEL_FOLDER"
        return "GGUF_FILE" if asset.path.suffix == ".gguf" else "FILE"

    @property
    def usage(self) -> str:
        names = [
            self.placeholder(a) if a in self.required else f"[{self.placeholder(a)}]" for a in self.arguments
        ]
        return " ".join(["repro.py", *names])

    def riding_files(self) -> dict[str, Path]:
        return {
            f"{self.folder(asset)}/{file.relative_to(asset.path)}": file
            for asset in self.riding
            for file in sorted(asset.path.rglob("*"))
            if file.is_file()
        }


def identity(asset: Asset) -> Any:
    return asset.digest if isinstance(asset, Built) else asset


def _distinct(assets: Iterable[Asset]) -> list[Asset]:
    return list({identity(asset): asset for asset in assets}.values())


def _whole(asset: Asset) -> Asset:
    return _whole(asset.whole) if isinstance(asset, Part) else asset


def _with_ingredients(asset: Asset) -> Iterator[Asset]:
    """An asset, after all that is needed to make it."""
    if isinstance(asset, Built) and not asset.rides_along:
        for value in asset.arguments.values():
            if isinstance(value, Asset):
                yield from _with_ingredients(_whole(value))
    yield asset
