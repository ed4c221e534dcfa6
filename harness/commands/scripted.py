"""`llm-conformance scripted`: write a model's scripted model, for a server that the user starts."""

import argparse
import filecmp
import shlex
import shutil
import sys
from pathlib import Path

from llm_conformance.fixtures.errors import Unsupported
from llm_conformance.fixtures.resolve import resolve
from llm_conformance.fixtures.scripted.files import scripted_folder, scripted_gguf
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a profile, a folder, a hub id or a .gguf file")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--gguf", type=Path, metavar="FILE", help="take the GGUF's tokenizer from this one")


def run(arguments: argparse.Namespace) -> int:
    model, out = resolve(arguments.model, arguments.gguf), arguments.out
    files, lacks = [], []
    for build in (scripted_folder, scripted_gguf):
        try:
            path = build(model).path
            files += sorted(path.iterdir()) if path.is_dir() else [path]
        except Unsupported as reason:
            lacks.append(str(reason))
    if not files:
        raise UsageError(f"{model.name} can have no scripted model: {lacks[0]}.")
    try:
        _copy(files, out)
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror or error}.") from error
    for why in lacks:
        print(printable(f"llm-conformance: warning: {why}."), file=sys.stderr)
    check = f"llm-conformance check {shlex.quote(str(out))} --url http://127.0.0.1:PORT/v1"
    print(printable(f"Wrote {', '.join(file.name for file in files)} to {out}.\nServe it, and run: {check}"))
    return 0


def _copy(files: list[Path], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    by_name = {file.name: file for file in files}
    for there in out.iterdir():
        ours = there.name in by_name and filecmp.cmp(there, by_name[there.name], shallow=False)
        if not (ours or there.name.startswith(".")):
            raise UsageError(f"{out} already holds another {there.name}. Give a new or empty folder.")
    for file in files:
        shutil.copyfile(file, out / file.name)
