import pytest

import milepost as mp
from milepost.launch.job_processes import RestartPolicy


def test_each_job_has_its_own_count_and_the_last_error_says_why():
    restarts, error = RestartPolicy(2), mp.MilepostError("trainer failed: it exited with 1.")
    assert [restarts.allows("trainer", step, error) for step in (1, 1, 2)] == [True, True, False]
    assert error.__notes__ == ["Giving up: trainer has had all of its restarts, 2."]
    assert restarts.allows("eval_dev", None, mp.SaveError("The disk is full."))


@pytest.mark.parametrize("error", [mp.UsageError(), mp.DivergedError(), mp.Interrupted(15)])
def test_what_would_only_happen_again_or_was_meant_is_not_restarted(error):
    assert not RestartPolicy(5).allows("trainer", 1, error)
