"""`llm-conformance scripted`: write the tiny test model to load into a server that you start yourself."""

import argparse
import filecmp
import shlex
import shutil
import sys
from pathlib import Path

from llm_conformance.fixtures.errors import Unsupported
from llm_conformance.fixtures.resolve import resolve_model_argument
from llm_conformance.fixtures.scripted.files import scripted_folder, scripted_gguf
from llm_conformance.harness.destinations import raise_if_inside_model_folder
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.text import escape_unprintable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a profile, a folder, a hub id or a .gguf file")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--gguf",
        type=Path,
        metavar="FILE",
        help="copy the tokenizer from this GGUF into the tiny test model's GGUF",
    )


def run(arguments: argparse.Namespace) -> int:
    model, out = resolve_model_argument(arguments.model, arguments.gguf), arguments.out
    raise_if_inside_model_folder("scripted", out, [arguments.model])
    files: dict[str, Path] = {}
    unsupported_reasons = []
    for build in (scripted_folder, scripted_gguf):
        try:
            path = build(model).path
            files |= _files_by_relative_path(path) if path.is_dir() else {path.name: path}
        except Unsupported as reason:
            unsupported_reasons.append(str(reason))
    if not files:
        raise UsageError(f"Cannot build a test model from {model.name}: {unsupported_reasons[0]}.")
    try:
        _copy_files(files, out)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror or error}.") from error
    for message in unsupported_reasons:
        print(escape_unprintable(f"llm-conformance: warning: {message}."), file=sys.stderr)
    check = f"llm-conformance check {shlex.quote(str(out))} --url http://127.0.0.1:PORT/v1"
    print(
        escape_unprintable(
            f"Wrote {', '.join(files)} to {out}.\nLoad this model into your server, then run: {check}"
        )
    )
    return 0


def _files_by_relative_path(folder: Path) -> dict[str, Path]:
    return {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if not file.is_dir()}


def _copy_files(files: dict[str, Path], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name, existing in _files_by_relative_path(out).items():
        identical = name in files and filecmp.cmp(existing, files[name], shallow=False)
        if not (identical or name.startswith(".")):
            raise UsageError(f"{out} already holds another {name}. Pass a new or empty folder as --out.")
    for name, file in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, out / name)
