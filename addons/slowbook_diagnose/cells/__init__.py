"""Runs a cell or a function on a copy of a running notebook's variables."""

EXTENSIONS = {
    "services": {"function": "copying:KernelCopy"},
}
