"""The parent process, the trials that it launches, and how they talk to slowbook."""
