"""`llm-conformance record`: save a model's predictions, for `check --reference` on another machine."""

import argparse
import importlib
from pathlib import Path

from llm_conformance.adapters.errors import Unsupported
from llm_conformance.adapters.registry import FILES_RUNTIME
from llm_conformance.adapters.roles import Files
from llm_conformance.harness import options
from llm_conformance.harness.destinations import raise_if_inside_model_folder
from llm_conformance.harness.privacy import api_keys_in_use
from llm_conformance.harness.run.session import Session
from llm_conformance.harness.workers.supervisor import LoadFailed
from llm_conformance.reports.errors import UsageError
from llm_conformance.reports.formats import FILE_FORMAT_VERSION, read_json, to_json, write_atomically
from llm_conformance.reports.redaction import redact_api_keys
from llm_conformance.reports.text import escape_unprintable

RECORDING_MODULE = (
    "llm_conformance.suites.deployment.recording"  # the harness does not import suites directly
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a profile, a folder or a hub id")
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="the JSON file to write")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="selects the prompts")
    shared = {flag: options.ARGUMENTS[flag] for flag in ("--device", "--dtype", "--timeout")}
    options.add_arguments(parser.add_argument, shared | options.places())


def run(arguments: argparse.Namespace) -> int:
    out, places = arguments.out, options.read_places(arguments)
    raise_if_inside_model_folder("record", out.absolute().parent, [arguments.model])
    if out.exists():
        try:
            read_json(out, "reference")
        except UsageError as error:
            raise UsageError(f"{out} exists and is not a reference file. Choose another --out.") from error
    runtime = next(iter(places["urls"]), "transformers")
    settings = {name: getattr(arguments, name) for name in ("seed", "device", "dtype", "timeout")}
    chosen = options.Options(real_weights=not places["urls"], no_known=True, **settings, **places)
    with Session(chosen) as session:
        model = session.model(arguments.model)
        files = session.runtime(FILES_RUNTIME).open(model, Files)
        try:
            cases = importlib.import_module(RECORDING_MODULE).record(session.runtime(runtime), files, model)
        except (Unsupported, LoadFailed) as error:
            raise UsageError(f"Cannot record {model.name}: {error}.") from error
    reference = {"format": FILE_FORMAT_VERSION, "model": Path(model.name).name, "cases": cases}
    try:
        write_atomically(out, to_json(redact_api_keys(reference, api_keys_in_use(chosen))))
    except OSError as error:
        raise UsageError(f"Cannot write to {out}: {error.strerror or error}.") from error
    print(
        escape_unprintable(
            f"Wrote the predictions for {len(cases)} prompts to {out}. Pass it to --reference."
        )
    )
    return 0
