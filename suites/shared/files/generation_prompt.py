"""A claim on the generation prompt, which is made of a model alone and against its base."""

from llm_conformance.harness.api import Check
from llm_conformance.suites.shared.files import relations as is_
from llm_conformance.suites.shared.files.fixes import Fix
from llm_conformance.suites.shared.files.model_files import QUESTION, ModelFiles, claim
from llm_conformance.suites.shared.files.steps import after_question


def claim_no_user_turn(files: ModelFiles, check: Check, fix: Fix | None = None) -> None:
    if header := files.user_header:
        claim(
            check,
            f"no user's turn in the generation prompt of {files.template_place}",
            files.chat().then(after_question),
            header,
            [QUESTION],
            lambda f: (
                f"With add_generation_prompt, {files.where(files.template_place)} ends the prompt with "
                f"{f.actual!r}, which opens a user's turn. The model will write the user's next message, or "
                "answer an empty one. End the prompt with the assistant's header alone."
            ),
            relation=is_.lacks,
            fix=fix,
        )
