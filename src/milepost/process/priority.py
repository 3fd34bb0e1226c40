"""Sets a session's share of the cores, for when they are short."""

import os
import time
from contextlib import suppress

_TRIES = 100
_RETRY_SECONDS = 0.05


def set_for_session(pid: int, increment: int) -> None:
    """Gives the session of process `pid` this process's niceness, plus `increment`.

    Linux may share the cores between sessions first (its "autogroups"). A process's own niceness
    then counts only against others in its session. Only a privileged user can take that one back,
    but anyone can take a session's back, as far as 0.
    """
    niceness = max(0, min(19, os.nice(0) + increment))
    with suppress(OSError), open(f"/proc/{pid}/autogroup", "r+b", buffering=0) as group:
        for _ in range(_TRIES):
            try:
                os.write(group.fileno(), b"%d" % niceness)
                return
            except BlockingIOError:  # The kernel takes ten such changes a second, from all users.
                time.sleep(_RETRY_SECONDS)
