"""A sample tool and calls to it, for rendering chat templates."""

_PARAMETERS = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "Any"}},
    "required": ["word"],
}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "Finds a word", "parameters": _PARAMETERS},
    }
]
_TOOL_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "Argument"}},
}
ONE_CALL_MESSAGE = {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]}
TWO_CALLS_MESSAGE = {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL, _TOOL_CALL]}
TOOL_RESULT_MESSAGE = {"role": "tool", "tool_call_id": "call12345", "content": "Result"}
