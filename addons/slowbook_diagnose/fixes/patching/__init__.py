"""Writes fixes into the user's source, with libcst. No file is changed."""


class Unwritable(Exception):
    """Says why a fix cannot be written into the source, in words that "since" can lead into."""
