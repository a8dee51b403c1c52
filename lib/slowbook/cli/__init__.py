"""The `slowbook` command line."""

import io
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. Ctrl-C and termination signals end it cleanly."""
    try:
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup sets SIGHUP to be ignored
                signal.signal(number, signal.default_int_handler)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        # Imported here, so that Ctrl-C during this slow import is caught.
        from slowbook.cli import commands

        return commands.run_command(argv)
    except KeyboardInterrupt:
        with suppress(OSError):  # the terminal may have gone
            print("Interrupted. Finished trials are kept in the run's folder.", file=sys.stderr)
        return 1
