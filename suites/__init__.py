"""The properties. The harness finds their rules in every test_*.py below here."""

# The order of reports, and of the sentences of a property's rule. Any other comes last.
SUITES = (
    *("roundtrip", "agreement", "special", "pad", "chat", "weights"),
    *("cache", "generate", "serve", "tools", "base"),
)
FOLDERS = ("tokenizer", "chat", "model", "serve", "tools", "files", "base")


def judges_tokenizer(property: str, files: bool) -> bool:
    """A whole run is not green unless such a cell was judged."""
    if files and property == "special.ids":
        return False  # it can compare two configs without a tokenizer
    return property.startswith(
        ("roundtrip.", "agreement.encode", "agreement.decode", "special.", "base.tokenizer")
    )
