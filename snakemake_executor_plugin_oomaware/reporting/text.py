"""Words and figures as every report prints them."""

MISSING = "-"


def harmless(text: str) -> str:
    """Spell out whatever a terminal would obey or hide: escapes, line breaks, bidi marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
