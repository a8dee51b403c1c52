"""From a trace of PyTorch's profiler to the GPU's timeline, tied to the host's. docs/traces.md."""

EXTENSIONS = {
    "names": {"record_trace": "record:record_trace"},
    "portable_names": {
        "read_trace": "diagnosis:read_trace",
        "compare_traces": "notebook:compare_traces",
        "show_timeline": "notebook:show_timeline",
    },
    "services": {"GPU times": "recorded:with_gpu_times"},
    "rules": {"trace": "parameters:trace_path"},
    "run_opened": {"traces": "parameters:hide_folders"},
}
