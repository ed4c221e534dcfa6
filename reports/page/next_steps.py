"""Explains why a cell was not tested, and what the reader can do to get it tested.

The step is chosen from statuses, reason ids, property ids and the run's settings, never from the wording of a
reason. Most `unsupported` cells share one reason id, so the other cells of the run serve as evidence of
whether the runtime or the model is the obstacle.
"""

import re
import shlex
from collections import defaultdict
from dataclasses import dataclass
from urllib.parse import urlencode

from llm_conformance.reports.page.areas import Area, area_of
from llm_conformance.reports.results import FILES, Result, Run, Status
from llm_conformance.reports.text import escape_unprintable

BLOCKED_BY_PREFIX = "blocked-by-"  # followed by a property id, this is a reason id
# reports/ cannot import the adapters or the suites. A test compares these tables with them.
SERVER_ONLY_RUNTIMES = ("litellm", "ollama", "url", "vllm")
REAL_MODEL_PROPERTIES = ("serve.consistency", "serve.context", "serve.reference")
# For properties that most models cannot be tested for: what the model needs, and a profile that has it.
MODEL_REQUIREMENTS = {
    "tools.parse": ("a chat template with tool calls", "agent"),
    "tools.prompt": ("a chat template with tool calls", "agent"),
    "weights.input_only_ids": ("tokens that have an embedding but no row in the LM head", "llama32_vision"),
}
DEFAULT_PROFILE = "llama32"
DEFAULT_SETTINGS = {"real_weights": False, "device": "cpu", "dtype": "float32"}
MAX_NAMES_LISTED = 5


@dataclass(frozen=True)
class Step:
    text: str
    command: str = ""  # to run in a shell
    link: str = ""  # to a filtered view of this page


@dataclass(frozen=True)
class Explanation:
    reason: str
    steps: tuple[Step, ...] = ()


class Explainer:
    """Explains the untested cells of one run."""

    def __init__(self, run: Run) -> None:
        self._settings = DEFAULT_SETTINGS | run.settings
        self._tested_by_property: dict[str, list[Result]] = defaultdict(list)
        for result in run.results:
            if result.status.judged:
                self._tested_by_property[result.property].append(result)
        loaded = [result for result in run.results if result.status is not Status.MISSING]
        self._available_models = {result.model for result in loaded}
        self._available_runtimes = {result.runtime for result in loaded}
        self._models_with_base = {
            result.model for result in loaded if result.status.judged and result.property.startswith("base.")
        }

    def explain(self, cell: Result) -> Explanation:
        """For a cell whose status is `missing` or `unsupported`."""
        if cell.status is Status.MISSING:
            return Explanation(cell.reason, self._steps_for_missing(cell))
        if cell.runtime != FILES and area_of(cell.property) is Area.FILES:
            return Explanation("this property checks only the model's files, never a runtime")
        if cell.runtime == FILES and cell.outcomes and not cell.outcomes.left_out:
            return Explanation("the model's files alone give this property nothing to check")
        return Explanation(cell.reason, self._steps_for_unsupported(cell))

    def _steps_for_missing(self, cell: Result) -> tuple[Step, ...]:
        install = Step("Install the runtime. This prints the command for each:", "llm-conformance list")
        download = Step(
            "Run again with access to the Hugging Face Hub, or pass a local copy of the model:",
            check_command("PATH"),
        )
        if cell.model in self._available_models:
            return (install,)
        if cell.runtime in self._available_runtimes:
            return (download,)
        return install, download

    def _steps_for_unsupported(self, cell: Result) -> tuple[Step, ...]:
        reason_ids = cell.outcomes.left_out if cell.outcomes else []
        blockers = [
            id.removeprefix(BLOCKED_BY_PREFIX) for id in reason_ids if id.startswith(BLOCKED_BY_PREFIX)
        ]
        if blockers:
            return tuple(
                Step(
                    f"A known fault in {blocker} prevents this test. Upgrade once that fault is fixed. "
                    "To see the fault:",
                    check_command(cell.model, cell.runtime, blocker),
                )
                for blocker in blockers
            )
        if cell.property.startswith("source."):
            command = check_command("PATH", None, cell.property, "--source", "ORIGINAL")
            return (Step("Name a converted or merged model, and the model that it came from:", command),)
        if cell.property in REAL_MODEL_PROPERTIES:
            flags = ["--real-weights"] if cell.property == "serve.reference" else []
            command = check_command(cell.model, "url", cell.property, *flags)
            return (Step("Start a server with the real model, and pass its address:", command),)
        if area_of(cell.property) is Area.FILES:
            return (self._step_for_files(cell),)
        if self._is_blocked_by_options(cell):
            text = "Run without --real-weights, --device and --dtype, so that a tiny test model is used:"
            return (Step(text, check_command(cell.model, None, cell.property)),)
        return self._steps_from_other_cells(cell) or _steps_without_evidence(cell)

    def _step_for_files(self, cell: Result) -> Step:
        against_base = cell.property.startswith("base.")
        if against_base and cell.model not in self._models_with_base:
            command = check_command(cell.model, FILES, "base", "--base", "BASE")
            return Step("Name the model that this one was made from:", command)
        flags = ["--base", "BASE"] if against_base else []
        if "weights" not in cell.property:
            command = check_command("PATH", FILES, cell.property, *flags)
            return Step("Compare two full model folders that both have this file:", command)
        if cell.model_revision and not self._settings["real_weights"]:  # only a Hub model has a revision
            command = check_command(cell.model, FILES, cell.property, *flags, "--real-weights")
            return Step("Download the weights too:", command)
        command = check_command("PATH", FILES, cell.property, *flags)
        return Step("Pass a model folder that has its safetensors weights:", command)

    def _is_blocked_by_options(self, cell: Result) -> bool:
        if area_of(cell.property) is not Area.GENERATION or cell.property in MODEL_REQUIREMENTS:
            return False
        if all(self._settings[name] == default for name, default in DEFAULT_SETTINGS.items()):
            return False
        if not any(other.model == cell.model for other in self._tested_by_property[cell.property]):
            return True
        # llama.cpp only ever runs the tiny test model, on the CPU and in float32.
        return cell.runtime == "llama.cpp" and cell.property != "agreement.config"

    def _steps_from_other_cells(self, cell: Result) -> tuple[Step, ...]:
        """Points to the cells of this run in which the property was tested."""
        tested = self._tested_by_property[cell.property]
        steps = []
        if models := [other.model for other in tested if other.runtime == cell.runtime]:
            text = f"Use another model. This runtime was tested with {list_names(models)}."
            steps.append(Step(text, link=_matrix_link(property=cell.property, runtime=cell.runtime)))
        runtimes = [other.runtime for other in tested if other.model == cell.model and other.runtime != FILES]
        if runtimes:
            text = f"Use another runtime. This model was tested on {list_names(runtimes)}."
            steps.append(Step(text, link=_matrix_link(property=cell.property, model=cell.model)))
        return tuple(steps)


def explain_not_run(model: str, runtime: str, property_id: str) -> Explanation:
    """For a place in a table for which the run has no result at all."""
    if runtime in SERVER_ONLY_RUNTIMES and area_of(property_id) is not Area.SERVER:
        return Explanation(
            f"{runtime} is tested only through its HTTP API, and this run did not test the property there"
        )
    step = Step("Run it:", check_command(model, runtime, property_id))
    return Explanation("this run did not include this cell", (step,))


def check_command(model: str, runtime: str | None = None, property_id: str | None = None, *flags: str) -> str:
    # Reports abbreviate absolute paths to ".../", and a name from a result file must not become an option.
    if model.startswith("...") or not re.fullmatch(r"[\w./][\w./:@+ -]*", model):
        model = "PATH"
    words = ["llm-conformance", "check", model]
    if runtime == "url":
        words += ["--url", "URL"]
    elif runtime:
        words += ["--runtime", runtime]
    if property_id:
        words += ["--property", property_id]
    return escape_unprintable(shlex.join([*words, *flags])).replace("\n", "\\n")


def list_names(names: list[str], limit: int = MAX_NAMES_LISTED) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) <= limit + 1:
        return ", ".join(distinct)
    return f"{', '.join(distinct[:limit])} and {len(distinct) - limit} more"


def _steps_without_evidence(cell: Result) -> tuple[Step, ...]:
    if cell.property in MODEL_REQUIREMENTS:
        requirement, profile = MODEL_REQUIREMENTS[cell.property]
        text = f"This needs a model with {requirement}. To test every runtime that supports it:"
        return (Step(text, check_command(profile, None, cell.property)),)
    other_runtimes = Step(
        "If the runtime lacks the feature, try all installed runtimes:",
        check_command(cell.model, None, cell.property),
    )
    if cell.model == DEFAULT_PROFILE:
        return (other_runtimes,)
    other_model = Step(
        "If the model lacks it, use a built-in model:", check_command(DEFAULT_PROFILE, None, cell.property)
    )
    return other_runtimes, other_model


def _matrix_link(**filters: str) -> str:
    return f"?{urlencode(filters, errors='backslashreplace')}#matrix"
