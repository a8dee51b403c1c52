"""From a trace of PyTorch's profiler to the GPU's timeline, tied to the host's. docs/traces.md."""
