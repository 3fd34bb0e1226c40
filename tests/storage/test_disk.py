import errno
import os

import pytest

from milepost.storage.disk import Disk


def test_allocating_reserves_the_room_and_raises_the_kernels_own_refusal(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        Disk().allocate(file.fileno(), 1 << 20)
        assert os.fstat(file.fileno()).st_size == 1 << 20
    # procfs can't allocate. glibc's emulation would write to this file instead.
    with open("/proc/self/comm", "wb") as file, pytest.raises(OSError) as caught:
        Disk().allocate(file.fileno(), 4096)
    assert caught.value.errno == errno.EOPNOTSUPP
