"""Runs a job as it is in a commit."""

EXTENSIONS = {
    "run": {"at_commit": "arms:at_commit", "commits": "arms:commits"},
}
