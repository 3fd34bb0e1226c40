"""Makes a process give way to others when cores are short."""

import os
import time
from contextlib import suppress

_TRIES = 100
_RETRY_SECONDS = 0.05


def lower(increment: int) -> None:
    """Adds to the niceness of this process and, where it leads a session, to the session's.

    Linux may share the cores equally between sessions (its "autogroups"). A process's own niceness
    then counts only against others in its session.
    """
    niceness = os.nice(increment)
    if os.getsid(0) != os.getpid():
        return
    with suppress(OSError), open("/proc/self/autogroup", "r+b", buffering=0) as group:
        for _ in range(_TRIES):
            try:
                os.write(group.fileno(), b"%d" % niceness)
                return
            except BlockingIOError:  # The kernel takes ten such changes a second, from all users.
                time.sleep(_RETRY_SECONDS)
