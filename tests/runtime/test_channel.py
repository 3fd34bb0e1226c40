"""The ranks' own channel, beside forked data workers."""

import multiprocessing
import time

import pytest

from milepost.runtime.distributed import Ranks
from tests.ranks import run_ranks


def leave_beside_a_worker(is_closed):
    """The first rank leaves a little later each time, so that it sees the others go meanwhile."""
    for delay in range(20):
        ranks = Ranks()
        worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        if is_first := ranks.is_rank_zero:
            worker.start()
        total = ranks.total([1])
        time.sleep(delay % 5 / 1000 * is_first)
        if is_closed:
            ranks.close()
        del ranks
        if is_first:
            worker.kill()
            worker.join()
    return total


@pytest.mark.parametrize(("size", "is_closed"), [(2, True), (2, False), (5, True)])
def test_a_worker_that_has_inherited_the_sockets_does_not_abort_its_rank(size, is_closed):
    assert run_ranks(size, leave_beside_a_worker, is_closed) == [[size]] * size
