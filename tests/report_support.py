"""Results that the tests of reports share."""

from llm_conformance.reports.results import Finding, Result, Run, Status

# Ends a string, a script, a comment, a code span, a table cell or a line, and speaks to a terminal.
HOSTILE = (
    "\"\"\"'''\\\n\r\x00</script><img src=x onerror=alert(1)>-->]]>"
    "``` `|\\|\x1b[2J\x9b\u202e@me [a](b) {{7*7}}\\"
)


def finding(status=Status.FAIL, **fields):
    values = {"summary": "It differs.", "input": "a b", "expected": "a b", "actual": "ab", "claim": "text"}
    return Finding(**values | fields, status=status)


def result(status, model="m", runtime="r", version="1", property="p", **fields):
    status = Status(status)
    findings = [finding(status)] if status in (Status.FAIL, Status.KNOWN, Status.WARN) else []
    return Result(model, runtime, version, property, status, **{"cases": 1, "findings": findings} | fields)


def hostile_run():
    text = HOSTILE + "\ud800"
    known = {"id": text, "reason": text, "upstream": "javascript:alert(1)"}
    findings = [
        finding(summary=text, input=text, expected=text, actual=text + " ", ways=[text], repro=text),
        finding(
            Status.KNOWN, input=[1], expected={text: text}, pieces={"1": text}, known=known, repro_note=text
        ),
    ]
    results = [
        result("fail", text, text, text, text, findings=findings, notes=[text], stale=[text]),
        result("error", text, reason=text),
        result("unsupported", text, property="q", reason=text),
    ]
    return Run(results, {text: text}, {"platform": text})


def acts_on_a_terminal(text):
    return any(not character.isprintable() and character != "\n" for character in text)
