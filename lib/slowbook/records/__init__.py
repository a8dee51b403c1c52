"""Typed records for everything that is sent between processes or written to disk.

Measured processes import these modules too, so all but `findings` use only Python 3.6 syntax and
the standard library.
"""
