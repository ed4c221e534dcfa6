"""Where a bundle's scripts get each file: from an argument, the hub, a package, or the bundle itself."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from llm_conformance.fixtures.assets import Asset, BuiltFolder, FileInFolder, PackageFile, UserFiles
from llm_conformance.reports.merge import BUILT_MODEL_SUBFOLDER


class AssetOrigins:
    def __init__(self, values: Iterable[Any], takes_arguments: bool = True) -> None:
        """`values` are all the arguments of the script's calls. Without `takes_arguments`, the script always
        downloads its hub models.
        """
        self.direct = _unique_assets(
            _outermost_folder_of(value) for value in values if isinstance(value, Asset)
        )
        self.all_assets = _unique_assets(
            source for asset in self.direct for source in _with_build_inputs(asset)
        )
        built = [asset for asset in self.all_assets if isinstance(asset, BuiltFolder)]
        self.bundled = [asset for asset in built if asset.copied_into_bundle]
        self.built_by_script = [asset for asset in built if not asset.copied_into_bundle]
        user_files = [asset for asset in self.all_assets if isinstance(asset, UserFiles) and takes_arguments]
        # The script's positional arguments: first the required ones, then those that have a default.
        self.required: list[Asset] = [asset for asset in user_files if not asset.hub_id]
        self.arguments: list[Asset] = [*self.required, *[asset for asset in user_files if asset.hub_id]]
        self.arguments += [asset for asset in self.direct if isinstance(asset, PackageFile)]

    @property
    def builds_from_user_files(self) -> bool:
        return any(
            isinstance(source, UserFiles) and source in self.arguments
            for asset in self.built_by_script
            for source in _with_build_inputs(asset)
        )

    def folder(self, asset: BuiltFolder) -> str:
        """The path of a built folder within the bundle."""
        peers = self.bundled if asset.copied_into_bundle else self.built_by_script
        number = [peer.digest for peer in peers].index(asset.digest) + 1
        name = "model" if number == 1 else f"model-{number}"
        return name if asset.copied_into_bundle else f"{BUILT_MODEL_SUBFOLDER}/{name}"

    def label(self, asset: Asset) -> str:
        """A name for the asset that contains no local path."""
        if isinstance(asset, BuiltFolder):
            return self.folder(asset)
        if isinstance(asset, FileInFolder):
            return f"{self.label(asset.parent)}/{asset.name}"
        if isinstance(asset, PackageFile):
            return f"{asset.package}/{asset.resource}"
        assert isinstance(asset, UserFiles)
        return asset.hub_id or self.placeholder(asset)

    def placeholder(self, asset: Asset) -> str:
        """An argument's name in a usage line."""
        if isinstance(asset, UserFiles) and asset.option:
            return f"{asset.option.upper()}_{'FOLDER' if asset.path.is_dir() else 'GGUF'}"
        if asset.path.is_dir():
            return "MODEL_FOLDER"
        return "GGUF_FILE" if asset.path.suffix == ".gguf" else "FILE"

    @property
    def usage(self) -> str:
        names = [
            self.placeholder(asset) if asset in self.required else f"[{self.placeholder(asset)}]"
            for asset in self.arguments
        ]
        return " ".join(["repro.py", *names])

    def bundled_files(self) -> dict[str, Path]:
        return {
            f"{self.folder(asset)}/{file.relative_to(asset.path)}": file
            for asset in self.bundled
            for file in sorted(asset.path.rglob("*"))
            if file.is_file()
        }


def asset_key(asset: Asset) -> Any:
    return asset.digest if isinstance(asset, BuiltFolder) else asset


def _unique_assets(assets: Iterable[Asset]) -> list[Asset]:
    return list({asset_key(asset): asset for asset in assets}.values())


def _outermost_folder_of(asset: Asset) -> Asset:
    return _outermost_folder_of(asset.parent) if isinstance(asset, FileInFolder) else asset


def _with_build_inputs(asset: Asset) -> Iterator[Asset]:
    """Yields everything that is needed to build the asset, and then the asset."""
    if isinstance(asset, BuiltFolder) and not asset.copied_into_bundle:
        for value in asset.arguments.values():
            if isinstance(value, Asset):
                yield from _with_build_inputs(_outermost_folder_of(value))
    yield asset
