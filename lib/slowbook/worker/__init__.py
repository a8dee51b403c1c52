"""What runs inside a measured process: Python 3.6 syntax, the standard library and torch."""
