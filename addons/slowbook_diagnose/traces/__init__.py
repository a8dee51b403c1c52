"""Analyse traces of PyTorch's profiler, and tie the GPU's time to the code. See docs/traces.md."""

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
