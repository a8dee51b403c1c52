"""Find the first slow release of torch, or commit. docs/bisect.md describes it."""
