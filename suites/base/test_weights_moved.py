"""Warns if a fine-tune has exactly its base model's weights."""

from llm_conformance.adapters.errors import Raised
from llm_conformance.adapters.roles import Files
from llm_conformance.suites.base.comparison import (
    Comparison,
    base_rule,
    skip_unless_model_and_base_have_weights,
)
from llm_conformance.suites.shared.files import relations, tensor_plans
from llm_conformance.suites.shared.files.model_files import claim
from llm_conformance.suites.shared.files.tensor_names import map_base_tensor_names_to_model

SAMPLING_STRIDE = 1 << 30  # training changes every row of a layer's matrix, so its first rows are enough


@base_rule("base.weights")
def test_some_weight_has_moved(pair: Comparison) -> None:
    """A model whose unquantized weights all equal the base model's gets a warning."""
    files, base = pair.files, pair.base
    skip_unless_model_and_base_have_weights(pair)
    types = {tensor["dtype"] for side in (files, base) for tensor in side.weights.tensors.values()}
    if files.is_gguf or base.is_gguf or files.model.is_adapter or not types <= tensor_plans.ROUNDING.keys():
        return
    plans = {}
    for base_name, name in map_base_tensor_names_to_model(files, base).items():
        if name not in files.weights.tensors:
            return
        tensor, source = (
            tensor_plans.describe_tensor(files, name),
            tensor_plans.describe_tensor(base, base_name),
        )
        if (plan := tensor_plans.make_plan(tensor, source, "same", {})) is None:
            return
        is_vocabulary = base_name in (base.weights.embedding, base.weights.head)
        plans[name] = plan | {"stride": 1 if is_vocabulary else SAMPLING_STRIDE}
    measure = files.operation(Files.distance).using(source=base.model.folder)
    rounding = max(map(tensor_plans.ROUNDING.__getitem__, types)) if len(types) > 1 else 0.0

    def has_moved(name: str) -> bool:
        return isinstance(result := measure(plans[name]), Raised) or not result["row_distance"] <= rounding

    last_read = sorted(plans, key=lambda name: -plans[name]["stride"])
    claim(
        pair.check,
        "some weight has moved",
        measure.given(plans.__getitem__),
        lambda name: rounding,
        [next(filter(has_moved, last_read), last_read[0])] if plans else [],
        lambda _: (
            "Every weight equals the base model's. If this model was fine-tuned, its adapter was not "
            "merged, or the wrong checkpoint was saved. To check a merge, add --source ADAPTER."
        ),
        relation=relations.some_row_differs,
        show=lambda _: ("a tensor that differs", "none"),
        warn=True,
    )
