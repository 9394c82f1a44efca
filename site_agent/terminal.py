"""Keeps text from the coordinator from acting on a terminal or a log."""


def printable(text: str) -> str:
    """With line breaks, escape codes and direction marks spelt out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
