"""Which lines of the interface's snapshot may go: those that the changelog explains."""

import re

# A line's pattern gives the words that an entry must have as code: what has gone, and from where.
_NAMED = (
    r"command (\S+)(?: (\S+))?",
    r"json ([\w-]+).*\.(\w+)",
    r"value (\w+) (\w+)",
    r"(?:metric|artifact|tag|column \w+) (.+)",
    r"(?:\w+\.)?(\w+)\((\w+).*\)",
    r"(?:(\w+).*\.)?(\w+)",
)


def unexplained(removed, changelog):
    """Return the lines that no entry of the newest release names. A whole explains its parts."""
    section = changelog.split("\n## ")[1]
    entries = [" ".join(re.findall(r"`([^`]+)`", each)) for each in re.split(r"^- ", section, flags=re.M)]
    wholes = tuple(f"{line}{joint}" for line in removed for joint in (" ", "(", ".", "[]"))
    return sorted(
        line
        for line in removed
        if not line.startswith(wholes) and not any(_names(entry, line) for entry in entries)
    )


def _names(code, line):
    words = next(filter(None, (re.fullmatch(pattern, line) for pattern in _NAMED))).groups()
    return all(re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code) for word in filter(None, words))
