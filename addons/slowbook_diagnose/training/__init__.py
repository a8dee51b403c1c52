"""Checks that two versions of a job train the same. See docs/training.md."""

EXTENSIONS = {
    "services": {"same work": "check:check_first_steps"},
}
