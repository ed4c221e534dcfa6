"""The properties. The harness finds their rules in every test_*.py below here."""

# The order of suites in reports, and of the folders whose rules describe a property. Others come last.
SUITES = (
    *("roundtrip", "agreement", "special", "pad", "chat", "weights"),
    *("cache", "generate", "packing", "serve", "tools", "base", "source"),
)
FOLDERS = ("tokenizer", "chat", "model", "serve", "tools", "deployment", "files", "base", "source")


def judges_tokenizer(property: str, files: bool) -> bool:
    """Whether this property reads the tokenizer. A full run passes only if one such cell was judged."""
    if files and property == "special.ids":
        return False  # it can compare two configs without a tokenizer
    return property.startswith(
        ("roundtrip.", "agreement.encode", "agreement.decode", "special.", "base.tokenizer")
    )
