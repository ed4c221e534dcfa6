"""Where a run may write: never into a model, and never over a file that it reads."""

import os
from collections.abc import Iterable
from pathlib import Path

from llm_conformance.fixtures import hub
from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import is_folder, is_same_file
from llm_conformance.reports.merge import RESULTS
from llm_conformance.reports.redaction import public_name

DEFAULT_OUT = Path("reports/latest")
Models = Iterable[str | None]  # as the user named them


def enclosing_model(path: Path, models: Models) -> Path | None:
    """The model's folder that `path` is in, by any name or link. Any model in the hub's cache counts."""
    real = Path(os.path.realpath(path))
    folders = [each for folder in _folders(models) for each in [folder, *_links(folder)]]
    for parent in [real, *real.parents]:
        in_hub_cache = parent.name.startswith("models--") and (parent / "snapshots").is_dir()
        if in_hub_cache or any(is_same_file(parent, folder) for folder in folders):
            return parent
    # A model may be a folder of links to files that are kept elsewhere.
    targets = (Path(os.path.realpath(each)).parent for each in folders if each.is_file())
    return real if any(is_same_file(real, target) for target in targets) else None


def _folders(models: Models) -> list[Path]:
    folders = []
    for name in filter(None, models):
        if name not in PROFILES and is_folder(name):
            folders.append(Path(name))
        elif copy := hub.local_copy(PROFILES.get(name, {}).get("hub_id", name)):
            folders.append(copy.path)
    return folders


def _links(folder: Path) -> list[Path]:
    return [each for each in folder.glob("*") if os.path.islink(each)]  # noqa: PTH114 (it never raises)


def require_outside_models(flag: str, path: Path, models: Models) -> None:
    if folder := enclosing_model(path, models):
        raise UsageError(f"{flag} never writes into a model's folder, such as {folder}. Give another.")


def output_folder(given: str | os.PathLike[str] | None, models: Models) -> Path:
    """From inside a model's folder, the default is in the cache."""
    if given is not None:
        require_outside_models("--out", Path(given), models)
        return Path(given).absolute()
    return working_folder(models) / DEFAULT_OUT


def working_folder(models: Models) -> Path:
    """The current folder, or a stand-in for it where that belongs to a model."""
    if enclosing_model(Path.cwd() / DEFAULT_OUT, models):
        return cache_folder().absolute() / "runs" / public_name(str(Path.cwd())).lstrip("./")
    return Path.cwd()


def require_baseline_kept(baseline: Path, out: Path) -> None:
    """The run's results must neither replace a file of the baseline nor become one."""
    if baseline.is_dir() and not (baseline / RESULTS).is_file():  # it is searched for result files
        real = Path(os.path.realpath(out))
        clash = any(is_same_file(baseline, parent) for parent in [real, *real.parents])
        files = list(baseline.rglob(RESULTS))
    else:
        clash, files = False, [baseline / RESULTS if baseline.is_dir() else baseline]
    if clash or any(is_same_file(file, out / RESULTS) for file in files):
        raise UsageError(
            f"This run would overwrite its baseline {baseline}. Copy that elsewhere, or give another --out."
        )
