"""The code inside a measured process. It keeps to Python 3.6, the standard library and torch."""
