"""Writes make_model.py, which builds the files that a bundle may not hold."""

from llm_conformance.harness.repro import imports, pins
from llm_conformance.harness.repro.draft import Draft
from llm_conformance.harness.repro.origins import Origins
from llm_conformance.reports.merge import MADE

NAME = "make_model.py"
# Packages that a library imports only when it is asked for this.
IMPLIED = {"sentencepiece_model_pb2": "protobuf"}


def make_model(origins: Origins, weights: bool) -> dict[str, bytes]:
    """The script and its data files."""
    draft = Draft(origins, weights, prefix="model-")
    finished = draft.name("finished")
    draft.setup += [f'{finished} = HERE / "{MADE}" / "finished"', f"{finished}.unlink(missing_ok=True)"]
    for asset in origins.made:
        draft.setup.append("")
        out = draft.argument("out", asset)
        call = draft.call(asset.function, [out], asset.arguments)
        draft.setup += [f"{out}.mkdir(parents=True, exist_ok=True)", call]
    source = imports.hoist_imports(draft.source([f"{finished}.touch()"]))
    standard, others, body = imports.split_imports(source)
    needs = [
        *draft.needs,
        *imports.imported_packages(source),
        *[v for k, v in IMPLIED.items() if k in source],
    ]
    head = pins.header(None, pins.versions(None, needs))
    head += f'"""Builds the model files that repro.py loads, in the folder "{MADE}"."""'
    sections = [head, "\n".join(standard), "\n".join(others), "\n" + body.lstrip("\n")]
    return {NAME: "\n\n".join(filter(None, sections)).encode(), **draft.data}
