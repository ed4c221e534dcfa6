"""Chooses how a finding's repro.py is written."""

from llm_conformance.harness.repro import script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.origins import AssetOrigins
from llm_conformance.harness.repro.templates import script_from_template


def write_script(case: ReproCase, origins: AssetOrigins, summary: str) -> script.Script:
    return script_from_template(case, origins, summary) or script.repro_script(case, origins, summary)
