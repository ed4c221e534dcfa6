"""A check of the generation prompt, shared by chat.prefix and base.template."""

from llm_conformance.harness.api import Check
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.fixes import Fix
from llm_conformance.suites.shared.files.model_files import SINGLE_TURN, ModelFiles, claim
from llm_conformance.suites.shared.files.steps import text_after_question


def claim_no_user_turn_in_generation_prompt(files: ModelFiles, check: Check, fix: Fix | None = None) -> None:
    if header := files.user_turn_header:
        claim(
            check,
            f"no user's turn in the generation prompt of {files.template_place}",
            files.chat().then(text_after_question),
            header,
            [SINGLE_TURN],
            lambda failure: (
                f"With add_generation_prompt, {files.describe_place(files.template_place)} ends the prompt "
                f"with {failure.actual!r}, which starts a user turn. The model will write the user's next "
                "message, or answer an empty one. End the prompt with only the assistant's header."
            ),
            relation=relations.lacks,
            fix=fix,
        )
