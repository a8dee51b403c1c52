"""Run a command as a kernel that offers less would: `no-listener|no-landlock|nothing COMMAND`."""

import os
import sys

from slowbook_sandbox.inside import seccomp

if sys.argv[1] == "no-listener":  # as under WSL 2, which has taken the only one
    os.set_inheritable(listener := seccomp.hold([]), True)
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    os.close(listener)
elif sys.argv[1] == "no-landlock":
    seccomp.refuse([seccomp.Syscall("landlock", (444, 444))])
else:
    numbers = {"seccomp": (317, 277), "unshare": (272, 97), "landlock": (444, 444)}
    seccomp.refuse([seccomp.Syscall(*each) for each in numbers.items()])
os.execvp(sys.argv[2], sys.argv[2:])
