"""A check of the generation prompt, shared by chat.prefix and base.template."""

from llm_conformance.harness.api import Check
from llm_conformance.suites.shared.files import relations
from llm_conformance.suites.shared.files.fixes import FixBuilder
from llm_conformance.suites.shared.files.model_files import SINGLE_USER_MESSAGE_CHAT, ModelFiles, claim
from llm_conformance.suites.shared.files.steps import text_after_user_message


def claim_no_user_turn_in_generation_prompt(
    files: ModelFiles, check: Check, fix: FixBuilder | None = None
) -> None:
    if header := files.text_that_starts_user_turn:
        claim(
            check,
            f"no user's turn in the generation prompt of {files.chat_template_location}",
            files.chat().then(text_after_user_message),
            header,
            [SINGLE_USER_MESSAGE_CHAT],
            lambda failure: (
                "With add_generation_prompt, "
                f"{files.describe_setting_location(files.chat_template_location)} ends the prompt with "
                f"{failure.actual!r}, which starts a user turn. The model will write the user's next "
                "message, or answer an empty one. End the prompt with only the assistant's header."
            ),
            relation=relations.does_not_contain,
            fix=fix,
        )
