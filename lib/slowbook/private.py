"""What must not be published: names and paths, which a run lists, and secrets, which it drops."""

import getpass
import html
import json
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

SECRET = "[secret]"
_SECRET_NAME = re.compile(
    r"SECRET|PASSW|CREDENTIAL|APIKEY|(^|_)(TOKEN|KEY|PASS|PAT|AUTH|COOKIE|DSN)(_|$)", re.IGNORECASE
)
_TOKEN = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-]{16,}")
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/:@\s]*:([^/@\s]{4,})@")
_ASSIGNED = r"(?i:(?<=token=)|(?<=secret=)|(?<=password=)|(?<=_key=))[^\s\"'\\<”]{8,}"


def words(run_folder: Path) -> dict[str, str]:
    """Return stand-ins to store with a run, as another machine may be the one to publish it."""
    found = {
        str(Path.cwd()): ".",
        str(Path.home()): "~",
        str(Path(__file__).parent): "<slowbook>",
        sys.prefix: "<python>",
        str(run_folder): "<run>",
        socket.gethostname(): "<host>",
        socket.gethostname().partition(".")[0]: "<host>",
    }
    with suppress(KeyError, OSError):  # a container's user may have no name
        found[getpass.getuser()] = "<user>"
    return {word: stand_in for word, stand_in in found.items() if len(word) > 1}


def redactor() -> Callable[[str], str]:
    """Return a function that removes this environment's secrets from plain text, JSON or HTML."""
    secrets = set()
    for name, value in os.environ.items():
        named = _SECRET_NAME.search(name) and len(value) >= 6
        secrets |= {value} if named or _TOKEN.fullmatch(value) else set()
        secrets |= set(_PASSWORD_IN_ADDRESS.findall(value))
    forms = (str, html.escape, lambda text: json.dumps(text)[1:-1])
    spelt = sorted({form(secret) for secret in secrets for form in forms}, key=len, reverse=True)
    pattern = re.compile("|".join([*map(re.escape, spelt), _ASSIGNED]))
    return lambda text: pattern.sub(SECRET, text)
