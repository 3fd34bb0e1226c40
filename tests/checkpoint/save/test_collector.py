import gc
import os

import pytest
import torch

import milepost as mp
from tests.checkpoint.support import resume, save


class Observer:
    def __init__(self):
        self.collecting = {}

    def state_dict(self):
        self.collecting["state_dict"] = gc.isenabled()
        return {}

    def load_state_dict(self, state):
        self.collecting["load_state_dict"] = gc.isenabled()


def test_the_collector_pauses_for_a_snapshot_but_not_for_a_parts_own_loading(tmp_path):
    observer = Observer()
    save(tmp_path, {"observer": observer})
    resume(tmp_path, {"observer": observer})
    assert observer.collecting == {"state_dict": False, "load_state_dict": True}


@pytest.mark.parametrize("enabled", [True, False])
def test_a_refused_save_leaves_the_collector_as_it_was(tmp_path, enabled):
    try:
        gc.enable() if enabled else gc.disable()
        with pytest.raises(mp.MilepostError):
            save(tmp_path, {"values": [torch.ones(1), object()]})
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_process_that_is_forked_during_a_snapshot_collects(tmp_path):
    class Forking(Observer):
        def state_dict(self):
            if not (child := os.fork()):
                os._exit(int(gc.isenabled()))
            return {"collects": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}

    assert save(tmp_path, {"data": Forking()}).load() == {"data": {"collects": 1}}
