"""A runtime reads the values that a model's config.json states."""

from llm_conformance.adapters.errors import Lacks
from llm_conformance.adapters.roles import ModelConfig
from llm_conformance.fixtures.formats.config import flattened_config, only_in_rope_parameters
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.settings import describe_mistyped_setting
from llm_conformance.harness.api import (
    Check,
    Failure,
    Given,
    NotJudged,
    Runtime,
    default_failure_summary,
    rule,
)
from llm_conformance.suites.shared.relations import same_config_setting

CHECKED_CONFIG_KEYS = (
    *("rope_theta", "rope_local_base_freq", "partial_rotary_factor", "original_max_position_embeddings"),
    *("sliding_window", "sliding_window_pattern", "layer_types"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
SETTING_ABSENT = NotJudged(
    "setting-not-held",
    "the setting cannot be compared, because config.json does not state it or the runtime does not report it",
)


@rule("agreement.config", {"settings": "text"}, reports_loading=ModelConfig)
def test_settings(runtime: Runtime, model: Model, check: Check) -> None:
    """A runtime reads the values that config.json states for RoPE, sliding windows, layer types and special
    token ids.
    """
    if problem := describe_mistyped_setting(model):
        check.skip(f"{problem}; see the results for the model's files")
        return
    read_setting = runtime.open(model, ModelConfig).operation(ModelConfig.read)
    values = flattened_config(model.config)
    names = [name for name in values if name in CHECKED_CONFIG_KEYS or name.startswith("rope_scaling.")]
    names = [name for name in names if values[name] is not None]
    loaded_names = [name for name in names if read_setting(name) is not None]
    if missing := [name for name in names if name not in loaded_names]:
        with check.part(f"The runtime's loaded config has no value for {', '.join(missing)}"):
            raise Lacks("all-config-settings")

    def explain(failure: Failure) -> str:
        if failure.raised:
            return default_failure_summary(failure)
        name = failure.input
        headline = f"config.json sets {name} to {failure.expected}, but the runtime uses {failure.actual}."
        if name in only_in_rope_parameters(model.config):
            return f"{headline} It does not read rope_parameters. Also set the value under its older key."
        if name.endswith("_token_id"):
            return f"{headline} The runtime will use the wrong token wherever it needs {name}."
        return f"{headline} The model will run with a different setting than it was trained with."

    check.that(
        "settings",
        read_setting,
        lambda name: values[name] if name in loaded_names else SETTING_ABSENT,
        Given(loaded_names),
        relation=same_config_setting,
        explain=explain,
    )
