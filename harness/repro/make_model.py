"""Writes make_model.py, which builds the model files that cannot be distributed in a bundle."""

from llm_conformance.harness.repro import imports, pins
from llm_conformance.harness.repro.draft import ScriptDraft
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.reports.merge import BUILT_MODEL_SUBFOLDER

FILE_NAME = "make_model.py"
# Packages that are imported indirectly, keyed by a name whose presence in a script shows that.
IMPLIED_REQUIREMENTS = {"sentencepiece_model_pb2": "protobuf"}
BUILD_STEP = f'subprocess.check_call([sys.executable, HERE / "{FILE_NAME}", *sys.argv[1:]])'  # in repro.py
# These come before the imports, which the environment of repro.py may lack.
EXIT_IF_BUILT = f"""\
finished_file = Path(__file__).resolve().parent / "{BUILT_MODEL_SUBFOLDER}" / "finished"
if finished_file.exists() and finished_file.read_text() == built_from:
    sys.exit(0)
finished_file.unlink(missing_ok=True)"""
BUILT_FROM_ARGUMENTS = """\
given_files = [file for name in sys.argv[1:] for file in [Path(name), *sorted(Path(name).glob("*"))]]
built_from = ascii([(str(file), file.exists() and file.stat().st_mtime) for file in given_files])"""
RESTART_UNDER_UV = """\
if "UV" in os.environ and "MAKE_MODEL_RESTARTED" not in os.environ:  # to get the packages listed above
    os.execve(os.environ["UV"], ["uv", "run", *sys.argv], os.environ | {"MAKE_MODEL_RESTARTED": "1"})"""


def make_model(origins: AssetOrigins, weights: bool) -> dict[str, bytes]:
    """Returns the script and its data files, by file name."""
    draft = ScriptDraft(origins, weights, prefix="model-")
    for asset in origins.built_by_script:
        draft.setup.append("")
        out = draft.argument("out", asset)
        call = draft.call(asset.function, [out], asset.arguments)
        draft.setup += [f"{out}.mkdir(parents=True, exist_ok=True)", call]
    source = imports.hoist_imports(draft.source(["finished_file.write_text(built_from)"]))
    standard, others, body = imports.split_imports(source)
    requirements = [
        *draft.extra_requirements,
        *imports.imported_packages(source),
        *[package for marker, package in IMPLIED_REQUIREMENTS.items() if marker in source],
    ]
    head = pins.pep723_header(None, pins.installed_package_versions(None, requirements))
    head += f'"""Builds the model files that repro.py loads, in the folder "{BUILT_MODEL_SUBFOLDER}"."""'
    standard = list(dict.fromkeys(["import os", "import sys", *standard, "from pathlib import Path"]))
    built_from = BUILT_FROM_ARGUMENTS if origins.builds_from_user_files else 'built_from = ""'
    guards = [built_from, EXIT_IF_BUILT, RESTART_UNDER_UV]
    sections = [head, "\n".join(standard), "\n".join(guards), "\n".join(others), "\n" + body.lstrip("\n")]
    return {FILE_NAME: "\n\n".join(filter(None, sections)).encode(), **draft.data}
