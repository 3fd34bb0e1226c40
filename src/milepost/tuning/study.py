"""The Optuna study that workers share: it picks each trial's values, and says when to prune.

Every use holds the study's lock, for a moment. Milepost's locks free themselves when a holder dies.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from milepost.data import seeding
from milepost.errors import MilepostError
from milepost.tuning.directory import StudyDirectory, TrialRecord
from milepost.tuning.journal import Journal
from milepost.tuning.plan import StudyPlan, plan_record
from milepost.tuning.sampler import sampler_for
from milepost.tuning.space import Choice, Range

if TYPE_CHECKING:
    from milepost.tuning.database import Database

_COMPLETE_BEFORE_PRUNING = 3
_DIRECTIONS = {"min": StudyDirection.MINIMIZE, "max": StudyDirection.MAXIMIZE}
# The sampler ignores failed trials, and would go back to where they failed. From pruned ones, it
# learns to stay away.
_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "infeasible": TrialState.PRUNED,
    "skipped": TrialState.FAIL,
}


class Study:
    def __init__(self, plan: StudyPlan, directory: StudyDirectory, url: str | None = None) -> None:
        self.plan, self.directory = plan, directory
        self._database = _open_database(url) if url is not None else None
        kind = self._database.kind if self._database else "journal"
        plan_record(plan, directory, kind)  # Refuse before even the lock is written.
        self._lock = directory.lock("study")
        with self._locked():
            record = plan_record(plan, directory, kind)
            self._storage = (
                self._database.open()
                if self._database
                else optuna.storages.JournalStorage(Journal(directory.journal, self._lock.check))
            )
            self._check_nothing_is_lost(record["name"])
            directory.record_file.write_record(dict(record))
            self._study = self._load_or_create(record["name"])

    def unfinished(self) -> list[int]:
        with self._locked():
            return [t.number for t in self._study.get_trials(False) if not t.state.is_finished()]

    def add_trial(self) -> bool:
        """False where the study has all its trials, by the `--trials` of the newest worker."""
        with self._locked():
            record = self.directory.read_record()
            wanted = record["trials"] if record else self.plan.trials
            if len(self._study.get_trials(False)) >= wanted:
                return False
            self._study.ask()
            return True

    def draw(self, number: int) -> dict[str, str]:
        """A trial's values. Optuna keeps each one as it is drawn, so a restart gets the same."""
        with self._locked():
            # Loaded anew, as a study object remembers the trials as they were when it last sampled.
            self._study = self._load_or_create(self._study.study_name)
            trial, words = self._trial(number), {}
            for key, values in self.plan.space.items():
                # With one seed for all, a restarted worker would repeat its first values.
                seed = seeding.derive(self.plan.experiment.seed, "trial", number, key) % 2**32
                self._study.sampler = sampler_for(self.plan.space, seed)
                words[key] = str(_suggest(trial, key, values))
            return words

    def report(self, number: int, step: int, value: float) -> bool:
        """Whether the trial should be pruned."""
        with self._locked():
            if step not in self._study.get_trials(False)[number].intermediate_values:
                self._trial(number).report(value, step)
            return self._trial(number).should_prune()

    def end(self, record: TrialRecord) -> None:
        with self._locked():
            trial = self._trial(record.number)
            trial.set_user_attr("outcome", record.state)
            trial.set_user_attr("reason", record.reason)
            value = record.value if record.state == "complete" else None
            self._study.tell(trial, value, _STATES[record.state])

    def _trial(self, number: int) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self._study, trial_id)

    def _load_or_create(self, name: str) -> optuna.Study:
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if self.plan.prune_after is not None:
            pruner = optuna.pruners.MedianPruner(_COMPLETE_BEFORE_PRUNING, self.plan.prune_after)
        if name not in optuna.get_all_study_names(self._storage):
            direction = _DIRECTIONS[self.plan.mode]
            optuna.create_study(storage=self._storage, study_name=name, direction=direction)
        return optuna.Study(name, self._storage, pruner=pruner)

    def _check_nothing_is_lost(self, name: str) -> None:
        """Refuses a storage that has lost trials, since new ones would reuse their folders."""
        is_known = name in optuna.get_all_study_names(self._storage)
        known = len(optuna.Study(name, self._storage).get_trials(False)) if is_known else 0
        if (found := max(self.directory.trial_numbers(), default=-1) + 1) > known:
            where = "the database" if self._database else self.directory.journal
            raise MilepostError(
                f"{self.directory} has {found} trials, but {where} knows of {known}. Use the "
                "storage that the study began with, or a new directory."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        while not self._lock.acquire():
            time.sleep(self.directory.root.poll_seconds / 5)
        verbosity = optuna.logging.get_verbosity()
        try:
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            with self._database.guarded() if self._database else nullcontext():
                yield
        finally:
            optuna.logging.set_verbosity(verbosity)
            self._lock.release()


def _open_database(url: str) -> Database:
    from milepost.tuning.database import Database  # SQLAlchemy is slow to import.

    return Database(url)


def _suggest(trial: optuna.Trial, key: str, values: Range | Choice) -> Any:
    if isinstance(values, Choice):
        return trial.suggest_categorical(key, values.words)
    if values.step:
        low, high = int(values.low), int(values.high)
        return trial.suggest_int(key, low, high, step=values.step, log=values.log)
    return float(trial.suggest_float(key, values.low, values.high, log=values.log))
