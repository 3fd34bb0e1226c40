"""Decides whether a run ends before its last step."""

from __future__ import annotations

import math
import time

from milepost.experiment.early_stopping import EarlyStopping
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.run.directory import TRIAL_STOPPED
from milepost.trainer.setup import TrainerContext

logger = Logger(__name__)


class Stopper:
    """Tells the loop before each step whether to stop. All ranks get the same answer.

    `reason` says why the run is over. It stays None at a signal, which only pauses the run.
    `last_step` is where an early stop ends it. With a sidecar's scores, that is usually behind.
    """

    def __init__(self, context: TrainerContext, cycle: LifeCycle) -> None:
        self._run, self._experiment, self._ranks = cycle.run, context.experiment, context.ranks
        self._cycle, self._trial = cycle, context.trial
        self.reset()

    @property
    def signal(self) -> int:
        """The stop signal that this rank has had, or 0."""
        return self._cycle.own_signal if self._cycle.is_listening else 0

    def reset(self) -> None:
        """Forgets any stop, since going back to a checkpoint withdraws the later steps' scores."""
        self.reason: str | None = None
        self.last_step: int | None = None
        self._request: tuple[str, int | None] | None = None
        """Rank 0's reason and last step, before the other ranks have heard them."""
        self._next_check = 0.0
        self._stop_ahead = math.inf
        """The step of a stop that is known already, where its steps are being done again."""
        has_rule = self._experiment.early_stop is not None
        self._rule = EarlyStopping(self._run, self._experiment) if has_rule else None

    def stop_for_trial(self) -> None:
        """Ends the run at this step because its trial says so, and records that for a restart."""
        self._request = TRIAL_STOPPED, None
        self._run.request_stop(self._experiment.steps)

    def check_soon(self) -> None:
        """Makes the next `should_stop` read the run's files, which it does only now and then."""
        self._next_check = 0.0

    def should_stop(self, step: int) -> bool:
        """Whether to take no step after this one, for a signal or for a `reason`."""
        if self._trial and not self._request and self._trial.should_stop():
            self.stop_for_trial()
        now = time.monotonic()
        is_due = now >= self._next_check or step >= self._stop_ahead
        if is_due and self._ranks.is_rank_zero and not self._request:
            try:
                self._request = self._read_request(step)
            except OSError as error:
                logger.trouble("The scores can't be read just now: %s", error)
            # Less often as the scores grow, so that reading them stays a hundredth of the time.
            cost = time.monotonic() - now
            self._next_check = now + max(5 * self._run.root.poll_seconds, 100 * cost)
        if self._ranks.size == 1 and self._request is None:
            return bool(self.signal)
        received, requested = self._ranks.largest([self.signal, self._request is not None])
        if requested:
            self.reason, self.last_step = self._ranks.exchange(self._request)[0] or (None, None)
        return bool(received or requested)

    def _read_request(self, step: int) -> tuple[str, int | None] | None:
        if self._rule:
            stop, last_step, _ = self._rule.decide(self._experiment)
            if stop and stop.step <= step:
                return stop.reason, last_step
            self._stop_ahead = stop.step if stop else math.inf
        reason = self._run.stop_reason(self._experiment.steps)
        return (reason, None) if reason else None
