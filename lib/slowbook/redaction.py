"""Keep passwords and tokens out of stored runs and reports. docs/safety.md defines a secret."""

import functools
import html
import importlib
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote, quote_plus

SECRET = "[secret]"
SHORTEST_SOUGHT = 6  # a shorter secret is hidden only beside its name, since it could be anything
LONGEST_SECRET = 8000  # a private key

_ALWAYS = re.compile(
    r"(^|_)(secrets?|pass(word|wd|phrase)?|pwd|credentials?|auth(orization)?|cookie|dsn|pat)$"
    r"|(api|access|secret|private|license|account|wandb)_?key$|password$"
)
# In a language model's options, a token is a piece of text.
_TEXT_TOKENS = "pad|padding|eos|bos|unk|mask|sep|cls|class|special|per|max|min|num|n|first|last"
_TEXT_TOKENS += "|start|end|stop|next|image|video|audio|placeholder|initializer|prompt|lang"
_TOKEN_NAME = re.compile(rf"(?!(.*_)?({_TEXT_TOKENS})_token$)(.*_|hf|api|auth|access)?token$")
_NO_VALUE = re.compile(
    r"(?i:true|false|none|null)|\{\w*\}?|\$\{?[A-Z_][A-Z0-9_]*\}?|\[secret\].*|<.*>|[-*.]+"
)

_NAME = r"(?<![\w.-])(?P<name>[A-Za-z_-][\w.-]{1,80})"
_QUOTED = r"""(?P<quote>\\?["'])(?P<quoted>[^\n]{1,400}?)(?P=quote)"""
# A comma, semicolon or bracket ends an unquoted value only if no more of a word follows.
_WORD = r"""[^\s"'\\”,;)}<\x1b]+"""
_BARE = rf"(?P<scheme>(?:Bearer|Basic|Token) )?(?P<bare>{_WORD}(?:[,;)}}]\w++(?!=)(?:{_WORD})?)*)"
# A lookahead keeps one name and value from swallowing the next, as in `train.py --token ...`.
_PAIR = re.compile(rf"""{_NAME}(?=(?P<between>["']?\]? ?[:=] *|["'], *| +)(?:{_QUOTED}|{_BARE}))""")
_IN_ADDRESS = re.compile(r"://[^/:@\s]*:([^/\s]+)@")
# Anyone who has a signed URL, such as one for S3, Google Cloud Storage or Azure, can use it.
_SIGNATURE = re.compile(
    r"""(?i)[?&;](?:[\w-]*[-_])?(?:sig|signature|hmac|credential|security-token)=([^\s&"'\\<>)]+)"""
)
_PRIVATE_KEY = re.compile(r"(?s)-----BEGIN [A-Z0-9 ]*PRIVATE KEY.*?(-----END [A-Z0-9 ]+-----|$)")
# Token formats that detect-secrets lacks: Hugging Face's, the many like OpenAI's, and W&B's.
_PREFIXED = r"(?:hf_|sk-|gsk_|github_pat_|wandb_v1_|AIza)(?=[\w-]*[A-Z0-9])[\w-]{20,}"
_RANDOM = r"(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])(?=(?:[A-Za-z]*\d){4})[A-Za-z0-9]{24,200}"
_TOKEN = re.compile(rf"(?<![\w+/-])(?:{_PREFIXED}|{_RANDOM})(?![\w+/])")
_HEXADECIMAL = re.compile(r"(?<![\w/.-])(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{32,}(?![\w/.-])")
_SECRET_VARIABLE = re.compile(
    r"(?i)SECRET|PASSW|CREDENTIAL|APIKEY|(^|_)(TOKEN|KEY|PASS|PAT|AUTH|COOKIE|DSN)(_|$)"
)
_TOKEN_IN_VARIABLE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-]{16,}")
_DETECTORS = ("aws", "github_token", "gitlab_token", "slack", "stripe", "sendgrid", "pypi_token")
_JSON_WEB_TOKEN = r"eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]*"

_known: set[str] = set()


def learn(given: Any, name: str = "") -> None:
    """Remember the secrets in arguments or settings, so that they are hidden in later output."""
    if isinstance(given, Mapping):
        for key, value in given.items():
            learn(value, str(key))
    elif isinstance(given, list | tuple):
        for value in given:
            learn(value, name)
    elif given is not None:
        text = str(given)
        secrets = [text[start:end] for start, end in _spans(text)] + _HEXADECIMAL.findall(text)
        _remember([*secrets, text] if _is_secret(name, text) else secrets)
        _remember(value for option, value in _options(text) if _is_secret(option, value))
        if name == "vary":  # NAME=V1,V2
            varied, _, values = text.partition("=")
            learn(values.split(","), varied)


def learn_variable(name: str, value: str) -> None:
    """Remember any secret in an environment variable that a job set, as from a .env file."""
    _known.update(_secrets_of_variable(name, value))


def learn_from_source(source: str) -> None:
    """Remember the secrets that a script assigns, so that they are hidden in its output."""
    pairs = (pair for pair in _PAIR.finditer(source) if pair["quoted"])
    _remember(pair["quoted"] for pair in pairs if _holds_a_secret(pair))


def redactor() -> Callable[[str], str]:
    """Return a function that removes secrets from a text."""
    return functools.partial(
        _redact, _known_secrets_pattern(frozenset(_known), frozenset(os.environ.items()))
    )


def redacted(value: Any, redact: Callable[[str], str] | None = None, name: str = "") -> Any:
    """Return a copy of JSON data without secrets in its keys or strings. Images are kept."""
    redact = redact or redactor()
    if isinstance(value, dict):
        return {redact(key): redacted(item, redact, key) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, redact, name) for item in value]
    if not isinstance(value, str) or name in ("image/png", "image/jpeg"):
        return value
    # A field named exactly `key` holds slowbook's hash of a parameter grid, which is no secret.
    return SECRET if name != "key" and _is_secret(name, value) else redact(value)


def tail(text: str, characters: int) -> str:
    """Return the last `characters` characters of a text, with its secrets removed.

    Secrets are removed before the text is cut, since half of a secret would not be recognized.
    """
    return redactor()(text[-characters - LONGEST_SECRET :])[-characters:]


def command_line(words: Iterable[str]) -> str:
    """Join arguments into a quoted shell command, with their secrets removed first."""
    return shlex.join(map(_as_a_word, words))


def restored(command: str, typed: Iterable[str]) -> str:
    """Put the secrets that the user typed back into a redacted command, so that it can be run.

    The result is meant for the user's own terminal.
    """
    for text in typed:
        arguments = text.partition(".py ")[2] or text
        command = command.replace(_within_quotes(_as_a_word(arguments)), _within_quotes(arguments))
    return command


def _as_a_word(text: str) -> str:
    """Remove the secrets from one word of a command, with any quotes around them."""
    return re.sub(rf"""(["']){re.escape(SECRET)}\1""", SECRET, redactor()(text))


def _within_quotes(text: str) -> str:
    """Return a text as it appears between a shell's single quotes."""
    return shlex.quote(text + " ")[1:-2]


def _options(text: str) -> Iterator[tuple[str, str]]:
    """Yield each option in a command line with its value, split as a shell would split them."""
    with suppress(ValueError):  # the text is not a command line
        words = shlex.split(text)
        for word, following in zip(words, [*words[1:], ""], strict=False):
            option, equals, value = word.partition("=")
            if equals:
                yield option, value
            elif word.startswith("-") and not following.startswith("-"):
                yield word, following


def _remember(values: Iterable[str]) -> None:
    """Add these values to the known secrets, if they are long enough to search for."""
    _known.update(value for value in values if len(value) >= SHORTEST_SOUGHT)


def _redact(sought: re.Pattern[str], text: str) -> str:
    """Replace every known or recognized secret in a text."""
    spans = sorted([*(match.span() for match in sought.finditer(text)), *_spans(text)])
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], SECRET] if start >= done else []
        done = max(done, end)
    return "".join(pieces) + text[done:]


def _spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of everything in a text that looks like a secret."""
    for pair in filter(_holds_a_secret, _PAIR.finditer(text)):
        yield pair.span("quoted" if pair["quoted"] else "bare")
    for match in (*_IN_ADDRESS.finditer(text), *_SIGNATURE.finditer(text)):
        if not _NO_VALUE.fullmatch(match[1]):
            yield match.span(1)
    if len(text) >= 20:
        for pattern in (_TOKEN, _PRIVATE_KEY, *_vendors_patterns()):
            yield from (match.span() for match in pattern.finditer(text))


def _holds_a_secret(pair: re.Match[str]) -> bool:
    """Say whether a matched name and value, such as `token=abc`, is a secret."""
    name, between, bare = pair["name"], pair["between"], pair["bare"]
    if not set(between) & set(":="):  # an option and its value, on a command line or in a list
        return (
            name[:1] == "-" and (bare or "")[:1] != "-" and _is_secret(name, pair["quoted"] or bare)
        )
    # An unquoted value may be part of a line of code or of a sentence.
    if bare and (
        set(bare) & set("([") or (between != "=" and _is_plain(bare) and not pair["scheme"])
    ):
        return False
    return _is_secret(name, pair["quoted"] or bare)


def _is_secret(name: str, value: str) -> bool:
    """Say whether an option's or a variable's value is a secret, judging mainly by its name."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).strip("_").lower()
    if not name or not value or _NO_VALUE.fullmatch(value):
        return False
    if _ALWAYS.search(name) or _TOKEN_NAME.fullmatch(name):
        return True
    return bool(re.search(r"(^|_)key$", name)) and len(value) >= 8 and not _is_plain(value)


def _is_plain(value: str) -> bool:
    """Say whether a value looks like a name, such as pixel_values, and not like random text."""
    return all(re.fullmatch(r"[A-Za-z]{0,15}\d{0,4}", word) for word in re.split(r"[_./-]", value))


def _secrets_of_variable(name: str, value: str) -> set[str]:
    """Return the secrets in one environment variable."""
    parts = {match for match in _IN_ADDRESS.findall(value) if len(match) >= 4}
    parts |= {match for match in _SIGNATURE.findall(value) if len(match) >= SHORTEST_SOUGHT}
    # The shell's PWD is the working folder.
    is_named = name != "PWD" and (_SECRET_VARIABLE.search(name) or _is_secret(name, value))
    if (is_named and len(value) >= SHORTEST_SOUGHT) or _TOKEN_IN_VARIABLE.fullmatch(value):
        parts.add(value)
    return parts


@functools.lru_cache(maxsize=1)
def _known_secrets_pattern(
    known: frozenset[str], variables: frozenset[tuple[str, str]]
) -> re.Pattern[str]:
    """Return a pattern that matches each known secret, in every escaped form."""
    secrets = known.union(*(_secrets_of_variable(*variable) for variable in variables))
    # The job may have printed a secret in any of these escaped forms.
    forms: list[Callable[[str], str]] = [str, html.escape, quote_plus, lambda s: quote(s, safe="")]
    forms += [lambda text: json.dumps(text)[1:-1], lambda text: repr(text)[1:-1]]
    forms += [lambda text: ascii(text)[1:-1], lambda text: repr(text.encode())[2:-1]]
    forms.append(_within_quotes)
    readable = (secret.encode(errors="replace").decode() for secret in secrets)
    spelt = secrets.union(form(secret) for secret in readable for form in forms)
    return re.compile("|".join(map(re.escape, sorted(spelt, key=len, reverse=True))) or "(?!)")


@functools.cache
def _vendors_patterns() -> list[re.Pattern[str]]:
    """Return regular expressions for well-known services' tokens, mostly from detect-secrets."""
    modules = [importlib.import_module(f"detect_secrets.plugins.{name}") for name in _DETECTORS]
    return [re.compile(_JSON_WEB_TOKEN)] + [
        pattern
        for module in modules
        for detector in vars(module).values()
        if isinstance(detector, type) and detector.__module__ == module.__name__
        for pattern in vars(detector).get("denylist", ())
    ]
