"""Runs the user's script, module or notebook as it is, with any ranks that it starts."""

EXTENSIONS = {
    "services": {"script": "targets:locate", "script process": "processes:ScriptProcess"},
    "observers": {"piped input": "piped_input:InputObserver"},
    "before_runs": {"piped input": "piped_input:tell_the_kernels"},
}
