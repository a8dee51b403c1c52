"""Writes fixes into the user's source, with libcst. No file is changed."""


class Unwritable(Exception):
    """A fix cannot be written into the source. The message is a clause that can follow "since"."""
