"""make_model.py builds its files once, and again when the model that it is given changes."""

import os
import subprocess
import sys

from llm_conformance.harness.repro import make_model

BUILD = 'finished_file.parent.mkdir(exist_ok=True)\nfinished_file.write_text(built_from)\nprint("built")'


def test_the_files_are_built_again_only_for_a_changed_model(tmp_path):
    lines = [
        "import sys",
        "from pathlib import Path",
        make_model.BUILT_FROM_ARGUMENTS,
        make_model.EXIT_IF_BUILT,
    ]
    (script := tmp_path / "make_model.py").write_text("\n".join([*lines, BUILD]))
    (model := tmp_path / "model").mkdir()
    (model / "tokenizer.json").write_text("{}")

    def builds(argument):
        return subprocess.check_output([sys.executable, script, argument], text=True) == "built\n"

    assert [builds(model), builds(model)] == [True, False]
    os.utime(model / "tokenizer.json", (0, 0))
    assert [builds(model), builds("org/name"), builds("org/name")] == [True, True, False]
