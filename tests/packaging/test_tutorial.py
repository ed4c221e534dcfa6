"""Follows docs/tutorial.md step by step in a copy of the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT


def test_every_step_prints_what_the_tutorial_shows(tmp_path):
    copy = tmp_path / "llm_conformance"  # under this name, it is imported in place of the installed one
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "latest", "build", "*.egg-info"))
    environ = os.environ | {"PYTHONPATH": str(tmp_path)}
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    assert {language for language, _ in blocks} == {"python", "console"}
    for language, text in blocks:
        if language == "python":
            (copy / text.split()[1]).write_text(text)
        for line, shown in re.findall(r"^\$ (.*)\n(.*)", text, re.M):
            program, *arguments = line.split()
            command = [Path(sys.executable).with_name(program), *arguments]
            done = subprocess.run(command, cwd=copy, env=environ, capture_output=True, text=True)
            assert done.returncode == 0 and shown in done.stdout, done.stdout + done.stderr
