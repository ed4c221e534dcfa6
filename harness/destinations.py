"""Decides where a run may write: never into a model's folder, and never over a file that it reads."""

import os
from collections.abc import Iterable
from pathlib import Path

from llm_conformance.fixtures import hub
from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import is_folder, is_same_file
from llm_conformance.reports.merge import RESULTS_FILENAME
from llm_conformance.reports.redaction import anonymized_path_name

DEFAULT_REPORT_FOLDER = Path("reports/latest")
ModelNames = Iterable[str | None]  # as given on the command line


def enclosing_model_folder(path: Path, models: ModelNames) -> Path | None:
    """The model folder that contains `path`, following symlinks. Any model in the hub's cache counts."""
    real = Path(os.path.realpath(path))
    protected = [entry for folder in _model_folders(models) for entry in [folder, *_symlinks_in(folder)]]
    for parent in [real, *real.parents]:
        in_hub_cache = parent.name.startswith("models--") and (parent / "snapshots").is_dir()
        if in_hub_cache or any(is_same_file(parent, entry) for entry in protected):
            return parent
    # A model folder may consist of symlinks to files that are stored elsewhere.
    targets = (Path(os.path.realpath(entry)).parent for entry in protected if entry.is_file())
    return real if any(is_same_file(real, target) for target in targets) else None


def _model_folders(models: ModelNames) -> list[Path]:
    folders = []
    for name in filter(None, models):
        if name not in PROFILES and is_folder(name):
            folders.append(Path(name))
        elif copy := hub.find_local_model_copy(PROFILES.get(name, {}).get("hub_id", name)):
            folders.append(copy.path)
    return folders


def _symlinks_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if os.path.islink(path)]  # noqa: PTH114 (it never raises)


def raise_if_inside_model_folder(flag: str, path: Path, models: ModelNames) -> None:
    if folder := enclosing_model_folder(path, models):
        raise UsageError(
            f"{flag} never writes into a model's folder, and {folder} is one. Choose another output folder."
        )


def resolve_report_folder(given: str | os.PathLike[str] | None, models: ModelNames) -> Path:
    """The folder for reports. When run from inside a model's folder, the default is in the cache folder."""
    if given is not None:
        raise_if_inside_model_folder("--out", Path(given), models)
        return Path(given).absolute()
    return working_folder_outside_models(models) / DEFAULT_REPORT_FOLDER


def working_folder_outside_models(models: ModelNames) -> Path:
    """The current folder, or a substitute in the cache folder if the current one belongs to a model."""
    if enclosing_model_folder(Path.cwd() / DEFAULT_REPORT_FOLDER, models):
        return cache_folder().absolute() / "runs" / anonymized_path_name(str(Path.cwd())).lstrip("./")
    return Path.cwd()


def raise_if_output_overwrites_baseline(baseline: Path, out: Path) -> None:
    """Raises UsageError if the run's results would overwrite the baseline, or be read as a part of it."""
    if baseline.is_dir() and not (baseline / RESULTS_FILENAME).is_file():  # searched recursively for results
        real = Path(os.path.realpath(out))
        clash = any(is_same_file(baseline, parent) for parent in [real, *real.parents])
        files = list(baseline.rglob(RESULTS_FILENAME))
    else:
        clash, files = False, [baseline / RESULTS_FILENAME if baseline.is_dir() else baseline]
    if clash or any(is_same_file(file, out / RESULTS_FILENAME) for file in files):
        raise UsageError(
            f"This run would overwrite its baseline {baseline}. "
            "Copy the baseline elsewhere, or pass a different --out."
        )
