"""On PYTHONPATH, this gives every slowbook worker the stand-in GPU, and no other process."""

import sys

if any(word.endswith("worker/__main__.py") for word in sys.orig_argv):
    import fake_gpu

    fake_gpu.install(setattr)
