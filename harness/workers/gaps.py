"""What the tested release of a runtime refuses or lacks. docs/adapters.md describes the files."""

import json
import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from llm_conformance.fixtures.model import Model


@dataclass(frozen=True)
class Gap:
    shows: str  # a pattern for the exception as "Type: message", or for what a failed control says
    reason: str
    on: list[str] | None = None  # the model types that have it; None: all
    config: str = "(?!)"  # or a pattern for the config of the models that have it
    # The runtime says so itself, so it counts for old releases and new model types as well.
    refusal: bool = False


@dataclass(frozen=True)
class Gaps:
    architectures: list[str]  # the model types of the tested release
    gaps: list[Gap]

    def reason(self, what: str, model: Model | None, old: bool) -> str | None:
        """Why `what` is no news on this model, if it is not."""
        for gap in self.gaps:
            if re.search(gap.shows, what) and (gap.on is None or (model and self._has(gap, model, old))):
                return gap.reason
        return None

    def _has(self, gap: Gap, model: Model, old: bool) -> bool:
        return (
            model.model_type in (gap.on or [])
            or (gap.refusal and (old or model.model_type not in self.architectures))
            or re.search(gap.config, json.dumps(model.config)) is not None
        )


@cache
def read_gaps(file: Path | None) -> Gaps:
    content = tomllib.loads(file.read_text(encoding="utf-8")) if file else {}
    return Gaps(content.get("architectures", []), [Gap(**table) for table in content.get("gap", [])])
