"""Makes a model's text safe to show."""


def printable(text: str) -> str:
    """Escape what a terminal would act on or hide. Line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def shortened(text: str, longest: int = 300) -> str:
    return text if len(text) <= longest else text[:longest] + " ..."
