"""Tell whether what is written to a connection is a series of HTTP requests that only read."""

import re
from typing import NamedTuple

_READS = (b"GET ", b"HEAD ", b"CONNECT ")  # a proxy's tunnel is then checked like any connection
# Each is matched against a request's host and its first line.
_OTHER_READS = (
    rb"\S* POST \S*/api/(models|datasets|spaces)/[^/\s]+/([^/\s]+/)?paths-info/",  # the Hub's files
    rb"oauth2\.googleapis\.com POST /token ",  # credentials, to read from Google Cloud Storage
    rb"169\.254\.169\.254 PUT /latest/api/token ",  # and from S3
)
_TLS_RECORD = re.compile(rb"[\x14-\x17]\x03")
_REQUEST = re.compile(rb"([A-Z]{3,16}) \S+ HTTP/1")
_END_OF_HEAD = b"\r\n\r\n"


class NotARead(Exception):
    """Raised when outgoing data is not a read-only HTTP request.

    The message says what kind of data it is, and never quotes it.
    """


class Stream(NamedTuple):
    head: bytes = b""  # the current request's line and headers, as far as they have been written
    body_left: int = 0
    is_encrypted: bool = False  # if so, its requests are checked before they are encrypted

    def after(self, data: bytes) -> "Stream":
        """Parse more bytes of outgoing HTTP requests, and return the parser's new state.

        Raise `NotARead` if they are not part of a read-only request, such as a GET.
        """
        if self.is_encrypted or (self == Stream() and _TLS_RECORD.match(data)):
            return Stream(is_encrypted=True)
        rest, body_left = self.head + data, self.body_left
        while len(rest) > body_left:
            head, ended, rest = rest[body_left:].partition(_END_OF_HEAD)
            _check(head, is_whole=bool(ended))
            if not ended:
                return Stream(head)
            body_left = int(_header(head, b"content-length") or 0)
        return Stream(b"", body_left - len(rest))


def _check(head: bytes, is_whole: bool) -> None:
    """Raise NotARead unless `head` is the start of a read-only HTTP request, such as a GET."""
    named = _header(head, b"host") + b" " + head
    is_a_read = head.startswith(_READS) or any(re.match(method, named) for method in _OTHER_READS)
    may_become_one = not is_whole and any(method.startswith(head) for method in _READS)
    if not (is_a_read or may_become_one) or _header(head, b"transfer-encoding"):
        request = _REQUEST.match(head)
        raise NotARead("a {} request".format(request.group(1).decode()) if request else "data")


def _header(head: bytes, name: bytes) -> bytes:
    """Return the value of an HTTP header, or empty bytes."""
    match = re.search(rb"(?i)\r\n" + name + rb":[ \t]*([^\r]*)", head)
    return match.group(1) if match else b""
