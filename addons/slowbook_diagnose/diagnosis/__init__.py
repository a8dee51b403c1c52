"""Finds why a job is slow, from the recording to the report. See docs/diagnose.md."""

EXTENSIONS = {
    "names": {
        "Diagnosis": "notebook:Diagnosis",
        "analyse": "reporting.profiling_run:analyse",
        "run_diagnosis": "whole:run_diagnosis",
    },
    "commands": {"diagnose": "command"},
    "checks": {"diagnose": "command:check_parameters"},
    "magics": {"diagnose": "magic:register"},
}
