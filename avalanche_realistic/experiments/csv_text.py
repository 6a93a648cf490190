"""Keeping a user's text as text in a CSV file."""

import re


def as_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would take for a formula.

    >>> as_cell("=1+1"), as_cell("cat"), as_cell(-1)
    ("'=1+1", 'cat', -1)
    """
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value
