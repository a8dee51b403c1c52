"""Keep the user's name, the host's name and their paths out of what is published."""

import html
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

# Fields that hold slowbook's own words, which a user's name may happen to match.
_OWN_WORDS = {"notebook", "status", "outcome", "type", "role", "method", "unit", "verdict", "url"}


def scrubber(private: Mapping[str, str], markup: bool = False) -> Callable[[str], str]:
    """Return a function that replaces private names and paths in a text with their placeholders."""
    escape = partial(html.escape, quote=False) if markup else str
    stand_ins = {escape(word): escape(stand_in) for word, stand_in in private.items()}
    if not stand_ins:
        return str
    words = "|".join(map(re.escape, sorted(stand_ins, key=len, reverse=True)))
    # A traceback's colour codes end in a letter, and run straight into the path.
    pattern = re.compile(rf"(?:(?<![^\W_])|(?<=[0-9\[]m))(?:{words})(?![^\W_])")

    def scrub(text: str) -> str:
        """Replace the user's name, host name and paths in a text with placeholders."""
        return pattern.sub(lambda match: stand_ins[match.group()], text)

    def scrub_between_tags(text: str) -> str:
        """Replace the user's name, host name and paths in HTML text, but not inside its tags."""
        return "".join(p if p[:1] == "<" else scrub(p) for p in re.split(r"(<[^>]*>)", text))

    return scrub_between_tags if markup else scrub


def scrubbed(value: Any, scrub: Callable[[str], str]) -> Any:
    """Return a copy of JSON data with `scrub` applied to its strings, to hide private names.

    Fields that hold slowbook's own words, such as "status", are left as they are.
    """
    if isinstance(value, dict):
        return {k: v if k in _OWN_WORDS else scrubbed(v, scrub) for k, v in value.items()}
    if isinstance(value, list):
        return [scrubbed(item, scrub) for item in value]
    return scrub(value) if isinstance(value, str) else value
