"""The Optuna study that workers share: it picks each trial's values, and says when to prune.

It lies in a journal file in the study's directory, or in a database. Every use holds the study's
lock for a moment, and that lock frees itself if its holder dies.
"""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import optuna
from optuna.storages import BaseStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from milepost.checkpoint import ScoreName
from milepost.data import rng
from milepost.errors import MilepostError
from milepost.log import Logger
from milepost.run.scores import ScoreHistory
from milepost.storage import Location
from milepost.tuning.sampler import sampler_for
from milepost.tuning.space import Choice, Range
from milepost.tuning.study_directory import ENDED, StudyDirectory, TrialRecord
from milepost.tuning.study_plan import StudyPlan, plan_record

if TYPE_CHECKING:
    from milepost.tuning.database import Database
from milepost.errors import require
from milepost.runtime.check_orders import orders

logger = Logger(__name__)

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
    """Creates or resumes the study of `plan` in `directory`, in the database at `url` if given.

    It raises `UsageError` if the directory holds another study. A damaged journal is rebuilt from
    the trials' folders.
    """

    def __init__(self, plan: StudyPlan, directory: StudyDirectory, url: str | None = None) -> None:
        require(not orders(), "A study can't be checked. Check its experiment instead.")
        self.plan, self.directory = plan, directory
        self._database = _open_database(url) if url is not None else None
        kind = self._database.kind if self._database else "journal"
        plan_record(plan, directory, kind)  # Refuse before even the lock is written.
        self._lock = directory.lock("study")
        self._journal: _JournalFile | None = None
        with self._locked():
            record = plan_record(plan, directory, kind)
            self._name = record["name"]
            if self._database:
                self._storage: BaseStorage = self._database.open()
                self._refuse_a_database_that_lost_trials()
            directory.write_record(record)
            if not self._database:
                self._open_journal()
            self._study = self._load_or_create()
        self.repair_trial_files()

    def repair_trial_files(self) -> None:
        """Rebuilds each ended trial's lost `trial.json`, without which it couldn't be the best."""
        with self._locked():
            folders = set(self.directory.trial_numbers())
            for trial in self._trials():
                is_due = trial.state.is_finished() and trial.number in folders
                if is_due and self.directory.read_trial(trial.number).state == "unknown":
                    file = self.directory.trial_file(trial.number)
                    logger.trouble("%s is damaged or missing, and is rebuilt.", file)
                    file.write_record(dataclasses.asdict(self._as_record(trial)))

    def unfinished(self) -> list[int]:
        """Returns the numbers of the trials that have been added and haven't ended."""
        with self._locked():
            return [t.number for t in self._trials() if not t.state.is_finished()]

    def add_trial(self) -> bool:
        """Adds a trial, or returns False if there are as many as the newest worker asked for."""
        with self._locked():
            record = self.directory.read_record()
            wanted = record["trials"] if record else self.plan.trials
            if len(self._trials()) >= wanted:
                return False
            self._study.ask()
            return True

    def draw(self, number: int) -> dict[str, str]:
        """Returns a trial's values. Optuna keeps each as it is drawn, so a resume gets the same."""
        with self._locked():
            # Loaded anew, as a study object remembers the trials as they were when it last sampled.
            self._study = self._load_or_create()
            trial, words = self._trial(number), {}
            for key, values in self.plan.space.items():
                # With one seed for all, a restarted worker would repeat its first values.
                seed = rng.derive(self.plan.experiment.seed, "trial", number, key) % 2**32
                self._study.sampler = sampler_for(self.plan.space, seed)
                words[key] = str(_suggest(trial, key, values))
            return words

    def report(self, number: int, step: int, value: float) -> bool:
        """Records a trial's score at a step, and returns whether the trial should be pruned."""
        with self._locked():
            if step not in self._trials()[number].intermediate_values:
                self._trial(number).report(value, step)
            return self._trial(number).should_prune()

    def end(self, record: TrialRecord) -> None:
        """Tells Optuna how a trial has ended, unless it knows already."""
        with self._locked():
            if not self._trials()[record.number].state.is_finished():
                self._tell_optuna(record)  # Otherwise the journal has just been rebuilt with it.

    def _tell_optuna(self, record: TrialRecord) -> None:
        trial = self._trial(record.number)
        # Later trials are pruned by these, and a journal that was cut short may lack some.
        job, metric = ScoreName.parse(self.plan.metric)
        scores = ScoreHistory(self.directory.run(record.number).sidecar(job)).of(metric)
        known = self._trials()[record.number].intermediate_values
        for step in sorted(scores.keys() - {0, *known}):
            trial.report(scores[step], step)
        trial.set_user_attr("outcome", record.state)
        trial.set_user_attr("reason", record.reason)
        value = record.value if record.state == "complete" else None
        self._study.tell(trial, value, _STATES[record.state])

    def _as_record(self, trial: FrozenTrial) -> TrialRecord:
        words, notes = {key: str(value) for key, value in trial.params.items()}, trial.user_attrs
        record = TrialRecord(trial.number, words, notes["outcome"], reason=notes["reason"])
        record.update_best(trial.intermediate_values, self.plan.mode)
        return record

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _trial(self, number: int) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        return optuna.Trial(self._study, trial_id)

    def _load_or_create(self) -> optuna.Study:
        name = self._name
        pruner: optuna.pruners.BasePruner = optuna.pruners.NopPruner()
        if self.plan.prune_after is not None:
            pruner = optuna.pruners.MedianPruner(_COMPLETE_BEFORE_PRUNING, self.plan.prune_after)
        if name not in optuna.get_all_study_names(self._storage):
            direction = _DIRECTIONS[self.plan.mode]
            optuna.create_study(storage=self._storage, study_name=name, direction=direction)
        return optuna.Study(name, self._storage, pruner=pruner)

    def _stored_trials(self) -> list[FrozenTrial]:
        is_known = self._name in optuna.get_all_study_names(self._storage)
        return (
            optuna.Study(self._name, self._storage).get_trials(deepcopy=False) if is_known else []
        )

    def _refuse_a_database_that_lost_trials(self) -> None:
        """Refuses what is most likely another database, since new trials would reuse folders."""
        known = len(self._stored_trials())
        if (found := max(self.directory.trial_numbers(), default=-1) + 1) > known:
            raise MilepostError(
                f"{self.directory} has {found} trials, but the database knows of {known}. Use the "
                "storage that the study began with, or a new directory."
            )

    def _open_journal(self) -> None:
        records = self.directory.read_trials()
        journal = _JournalFile(self.directory.journal, self._lock.check)
        try:
            self._storage = optuna.storages.JournalStorage(journal)
            drawn = [trial.params.keys() for trial in self._stored_trials()]
            is_whole = all(record.params.keys() <= drawn[record.number] for record in records)
        except Exception:  # Optuna replays the lines unchecked, so damage may raise anything.
            is_whole = False
        if not is_whole:
            self._rebuild(journal, records)
        self._study, self._journal = self._load_or_create(), journal

    def _rebuild(self, journal: _JournalFile, records: list[TrialRecord]) -> None:
        """Rebuilds the journal from the trials' folders. A trial that has none is drawn anew."""
        directory, by_number = self.directory, {record.number: record for record in records}
        for record in records:
            if not record.params and directory.run(record.number).read_record():
                raise MilepostError(
                    f"{directory.journal} and {directory.trial_file(record.number)} are both "
                    "damaged or missing. Put back a copy of either, or move that trial's folder "
                    "away to run it anew."
                )
        journal.start_draft()
        self._storage = optuna.storages.JournalStorage(journal)
        self._study = self._load_or_create()
        for number in range(max(by_number, default=-1) + 1):
            record, space = by_number.get(number, TrialRecord(number)), self.plan.space
            values = {key: _value(word, space[key]) for key, word in record.params.items()}
            self._study.enqueue_trial(values)
            trial = self._study.ask()
            for key in values:
                _suggest(trial, key, space[key])
            if record.state in ENDED:
                self._tell_optuna(record)
        journal.publish()
        logger.trouble(
            "%s is damaged or missing, and is rebuilt from the trials' folders.", directory.journal
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        while not self._lock.acquire():
            time.sleep(self.directory.root.poll_seconds / 5)
        verbosity = optuna.logging.get_verbosity()
        try:
            optuna.logging.set_verbosity(optuna.logging.WARNING)
            with self._database.guarded() if self._database else nullcontext():
                if self._journal and not self._journal.refresh():
                    self._open_journal()
                yield
        finally:
            optuna.logging.set_verbosity(verbosity)
            self._lock.release()


def _open_database(url: str) -> Database:
    from milepost.tuning.database import Database  # SQLAlchemy is slow to import.

    return Database(url)


def _value(word: str, values: Range | Choice) -> str | float:
    return word if isinstance(values, Choice) else int(word) if values.step else float(word)


def _suggest(trial: optuna.Trial, key: str, values: Range | Choice) -> Any:
    if isinstance(values, Choice):
        return trial.suggest_categorical(key, values.words)
    if values.step:
        low, high = int(values.low), int(values.high)
        return trial.suggest_int(key, low, high, step=values.step, log=values.log)
    return float(trial.suggest_float(key, values.low, values.high, log=values.log))


class _JournalFile(BaseJournalBackend):
    """Optuna's journal file, kept through Milepost's storage and cached in memory.

    Optuna's own backend needs a local disk, waits out a dead worker's lock file, and can't continue
    after a torn line. This one writes the same format, but replaces the file whole, under the
    study's lock.
    """

    def __init__(self, file: Location, check_lock: Callable[[], None]) -> None:
        self._file, self._check_lock = file, check_lock
        self._data = self._read()
        self._is_draft = False

    def refresh(self) -> bool:
        """Takes in what other workers have added. Returns False if the file changed otherwise."""
        data = self._read()
        if is_extended := data.startswith(self._data):
            self._data = data
        return is_extended

    def start_draft(self) -> None:
        """Empties the journal, but leaves the file as it is until `publish`."""
        self._data, self._is_draft = b"", True

    def publish(self) -> None:
        """Writes the journal to its file, if the study's lock is still held."""
        self._check_lock()
        self._file.write(self._data)
        self._is_draft = False

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return list(map(json.loads, self._data.splitlines()[log_number_from:]))

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        added = [json.dumps(log, separators=(",", ":")).encode() + b"\n" for log in logs]
        self._data = b"".join([self._data, *added])
        if not self._is_draft:
            self.publish()

    def _read(self) -> bytes:
        try:
            data = self._file.read()
        except FileNotFoundError:
            return b""
        return data[: data.rfind(b"\n") + 1]  # Another program may have left half a line.
