"""Arbitrary histories of saves, scores, leases, deletions and crashes, against a model."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import milepost as mp
from milepost.checkpoint.directory.leases import Lease
from tests.checkpoint.disks import FailingDisk
from tests.checkpoint.support import litter_in, number_in, numbered

KEEP = mp.Keep(last=2, best=1, metric="eval/loss", unscored=1)
NEVER = 1 << 60
picks = st.integers(0, 9)


class Store(RuleBasedStateMachine):
    def __init__(self, parent):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir=parent))
        self.numbers, self.losses = {}, {}  # What should be listed, by step.
        self.leases = []
        self.saves = 0
        self._open()

    def _open(self):
        self.disk = FailingDisk(NEVER, for_good=True)
        self.saver = mp.Checkpointer(self.disk.at(self.directory), keep=KEEP, background=False)

    def _listed(self):
        return {checkpoint.step: checkpoint for checkpoint in mp.checkpoints(self.directory)}

    def _kept(self):
        steps = sorted(self.numbers)
        best = sorted(self.losses, key=lambda step: (self.losses[step], step))[:1]
        unscored = [step for step in steps[:-2] if step not in self.losses][-1:]
        leased = [c.step for _, c, number in self.leases if self.numbers.get(c.step) == number]
        return {*steps[-2:], *best, *unscored, *leased}

    def _publish(self, step):
        self.numbers[step] = self.saves
        self.losses.pop(step, None)

    def _forget_all_but(self, steps):
        self.numbers = {step: n for step, n in self.numbers.items() if step in steps}
        self.losses = {step: loss for step, loss in self.losses.items() if step in steps}

    def _next(self, advance):
        self.saves += 1
        return max(self.numbers, default=0) + advance

    @rule(advance=st.sampled_from([1, 1, 0]))
    def save(self, advance):
        step = self._next(advance)
        self.saver.save(step, numbered(self.saves))
        self._publish(step)
        self._forget_all_but(self._kept())

    @rule(advance=st.sampled_from([1, 1, 0]), operations=st.sampled_from(range(0, 130, 3)))
    def crash_in_a_save(self, advance, operations):
        """From some operation on nothing reaches the disk, as when the process is killed."""
        step, acknowledged = self._next(advance), False
        self.disk.left = operations
        with suppress(mp.SaveError):
            self.saver.save(step, numbered(self.saves))
            acknowledged = True
        self.disk.left = 0
        with suppress(mp.SaveError):
            self.saver.close()
        listed = self._listed()
        if acknowledged or (step in listed and number_in(listed[step]) == self.saves):
            self._publish(step)
        assert self._kept() <= set(listed)
        self._forget_all_but(listed)
        self._open()

    @precondition(lambda self: self.numbers)
    @rule(pick=picks, loss=st.integers(0, 3))
    def score(self, pick, loss):
        if unscored := [step for step in sorted(self.numbers) if step not in self.losses]:
            step = unscored[pick % len(unscored)]
            self._listed()[step].record("eval", {"loss": loss})
            self.losses[step] = loss

    @precondition(lambda self: self.numbers)
    @rule(pick=picks)
    def lease(self, pick):
        step = sorted(self.numbers)[pick % len(self.numbers)]
        checkpoint = self._listed()[step]
        lease = Lease(checkpoint)
        assert lease.acquire()
        self.leases.append((lease, checkpoint, self.numbers[step]))

    @precondition(lambda self: self.leases)
    @rule(pick=picks)
    def release(self, pick):
        self.leases.pop(pick % len(self.leases))[0].release()

    @precondition(lambda self: len(self.numbers) > 1)
    @rule()
    def retire_the_newest(self):
        newest = max(self.numbers)
        self.saver.retire([self._listed()[newest]])
        self._forget_all_but(set(self.numbers) - {newest})

    @invariant()
    def the_listing_matches_the_model(self):
        listed = self._listed()
        assert {step: number_in(c) for step, c in listed.items()} == self.numbers
        assert {s: c.scores["eval/loss"] for s, c in listed.items() if c.scores} == self.losses

    @invariant()
    def leased_saves_can_be_read(self):
        assert all(number_in(checkpoint) == number for _, checkpoint, number in self.leases)

    def teardown(self):
        for lease, *_ in self.leases:
            lease.release()
        self.saver.save(self._next(1), numbered(0))
        self.saver.close()
        assert [path for path in litter_in(self.directory) if "/scores." not in path] == []
        shutil.rmtree(self.directory)


@pytest.mark.slow
def test_any_history_keeps_exactly_what_the_rules_and_leases_hold(tmp_path):
    limits = settings(max_examples=30, stateful_step_count=25)
    run_state_machine_as_test(lambda: Store(tmp_path), settings=limits)
