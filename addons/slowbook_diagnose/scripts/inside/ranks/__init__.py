"""Jobs with several ranks. docs/ranks.md says how they are started and kept in step."""
