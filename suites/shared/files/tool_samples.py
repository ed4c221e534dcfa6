"""A sample tool and calls to it, for rendering chat templates."""

_SAMPLE_TOOL_PARAMETERS_SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "description": "Any"}},
    "required": ["word"],
}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Finds a word",
            "parameters": _SAMPLE_TOOL_PARAMETERS_SCHEMA,
        },
    }
]
_SAMPLE_TOOL_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "Argument"}},
}
MESSAGE_WITH_ONE_TOOL_CALL = {"role": "assistant", "content": "", "tool_calls": [_SAMPLE_TOOL_CALL]}
MESSAGE_WITH_TWO_TOOL_CALLS = {
    "role": "assistant",
    "content": "",
    "tool_calls": [_SAMPLE_TOOL_CALL, _SAMPLE_TOOL_CALL],
}
TOOL_RESULT_MESSAGE = {"role": "tool", "tool_call_id": "call12345", "content": "Result"}
