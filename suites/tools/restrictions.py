"""The request fields that restrict which tool calls a response may have."""

from llm_conformance.suites.tools.conversations import TOOL_NAMES, tool_call
from llm_conformance.suites.tools.messages import SIMPLE_CALL, Json
from llm_conformance.suites.tools.tool_template import CALL_TURN
from llm_conformance.suites.tools.turn_scripts import TEXT_TURN

OTHER_CALL = tool_call("other_tool")
TWO_CALLS_TURN: Json = {"calls": [SIMPLE_CALL, tool_call(TOOL_NAMES[1])]}
# For each claim: the request's fields, and the simplest output that disobeys them.
RESTRICTIONS: dict[str, tuple[Json, Json]] = {
    "required": ({"tool_choice": "required"}, TEXT_TURN),
    "named tool": (
        {"tool_choice": {"type": "function", "function": {"name": OTHER_CALL["name"]}}},
        CALL_TURN,
    ),
    "one call": ({"parallel_tool_calls": False}, TWO_CALLS_TURN),
}
PROBLEM_BY_CLAIM = {
    "required": "The request requires a tool call, but the response ends without one",
    "named tool": f"The request names the tool {OTHER_CALL['name']}, but the response does not call that one",
    "one call": "The request turns parallel tool calls off, but the response has several",
}
