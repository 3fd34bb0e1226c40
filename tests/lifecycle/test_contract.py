"""What every way in promises: one's own loop, an experiment, Transformers and Lightning."""

import ctypes
import errno
import logging
import os
import shutil
import signal
import sys
import time

import pytest
import torch

import milepost as mp
from milepost.errors import STOP_SIGNALS
from milepost.lifecycle.watchdog import monitor
from milepost.storage.local import LocalLocation
from milepost.storage.local_files import LocalLog
from tests.lifecycle import ways
from tests.lifecycle.ways import crash, in_a_child, start_child
from tests.support import Crash, command, exit_code
from tests.tasks import Points
from tests.waiting import PATIENCE, wait_until

pytestmark = pytest.mark.filterwarnings("ignore")

EVERY_ROW = [2, 4, 6, 8, 10, 12]
WAYS = [
    ways.OwnLoop,
    ways.Experiment,
    pytest.param(ways.Transformers, marks=pytest.mark.slow),
    pytest.param(ways.Lightning, marks=pytest.mark.slow),
]


@pytest.fixture(params=WAYS)
def way(request, tmp_path):
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    yield request.param(tmp_path / "run")
    for number, handler in handlers.items():
        signal.signal(number, handler)


def sending(*numbers):
    return lambda: [signal.raise_signal(number) for number in numbers]


def assert_ends_as_if_undisturbed(way, **options):
    weights = way.train(**options)
    straight = type(way)(way.folder.with_name("straight"))
    torch.testing.assert_close(weights, straight.train(), rtol=0, atol=0)
    assert way.logged_steps() == straight.logged_steps() == EVERY_ROW
    assert way.facts()["state"] == "finished"


# Signals


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_its_step_and_raises(way, number):
    with pytest.raises(mp.Interrupted) as stop:
        way.train({6: sending(number)})
    assert stop.value.code == 128 + number
    assert (way.saved_steps(), way.facts()["state"]) == ([4, 6], "stopped")
    assert_ends_as_if_undisturbed(way)


@pytest.mark.parametrize("is_set_early", [True, False])
def test_the_scripts_own_handler_runs_after_the_save_and_comes_back(way, is_set_early):
    seen = []

    def handler(number, frame):
        seen.append(way.saved_steps())

    def set_handler():
        signal.signal(signal.SIGTERM, handler)

    before = signal.getsignal(signal.SIGINT)
    if is_set_early:
        set_handler()
    with pytest.raises(mp.Interrupted):
        way.train({2: int if is_set_early else set_handler, 6: sending(signal.SIGTERM)})
    assert seen == [[4, 6]]
    assert signal.getsignal(signal.SIGINT) is before
    assert signal.getsignal(signal.SIGTERM) is handler or not is_set_early


def test_a_handler_that_exits_with_success_leaves_the_run_unfinished(way):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with pytest.raises(SystemExit):
        way.train({6: sending(signal.SIGTERM)})
    assert (way.saved_steps(), way.facts()["state"]) == ([4, 6], "stopped")


def test_an_ignored_sighup_stays_ignored(way):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert_ends_as_if_undisturbed(way, acts={6: sending(signal.SIGHUP)})


def test_a_second_ctrl_c_exits_at_once(way):
    assert in_a_child(lambda: way.train({6: sending(signal.SIGINT, signal.SIGINT)})) == 130
    assert 6 not in way.saved_steps()


def test_a_signal_to_the_whole_job_leaves_the_workers_alive_for_the_save(way):
    def signal_the_job():
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.2)  # Long enough for a worker to die, if it is going to.

    assert in_a_child(lambda: way.train({3: signal_the_job}, workers=2)) == 143
    assert way.saved_steps() == [3]


def test_a_signal_is_given_up_where_no_step_ends(way, monkeypatch, caplog):
    def hang():
        signal.raise_signal(signal.SIGTERM)
        time.sleep(PATIENCE)

    monkeypatch.setattr(monitor, "HOLD_SECONDS", 0.2)
    with pytest.raises(mp.Interrupted):
        way.train({6: hang})
    assert "No step has ended since SIGTERM" in caplog.text
    assert (way.saved_steps(), way.facts()["state"]) == ([4], "stopped")
    assert_ends_as_if_undisturbed(way)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signals", "reason"), [(1, "by SIGTERM, as no step ended"), (2, "by a second SIGTERM")]
)
def test_a_signal_ends_a_loop_that_holds_the_gil(way, tmp_path, monkeypatch, signals, reason):
    def hang():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Or it would end the sleep.
        (tmp_path / "hanging").touch()
        ctypes.PyDLL(None).sleep(PATIENCE)

    monkeypatch.setattr(monitor, "HOLD_SECONDS", 0.2 if signals == 1 else PATIENCE)
    process = start_child(lambda: way.train({6: hang}, stall_timeout=PATIENCE))
    wait_until((tmp_path / "hanging").exists)
    for _ in range(signals):
        process.terminate()
        process.join(2)
    assert exit_code(process) == -signal.SIGKILL
    (job,) = way.facts()["jobs"].values()
    assert reason in job["reason"] and 6 not in way.saved_steps()


# Kills, the log and the status


def test_after_a_kill_it_ends_bit_for_bit_and_has_logged_each_step_once(way):
    def kill():
        wait_until(lambda: way.saved_steps() == [4, 8])
        signal.raise_signal(signal.SIGKILL)

    assert in_a_child(lambda: way.train({11: kill})) == -signal.SIGKILL
    assert (way.logged_steps()[-1], way.facts()["state"]) == (10, "dead")
    assert_ends_as_if_undisturbed(way)
    assert_ends_as_if_undisturbed(way)


def test_status_and_report_show_the_progress_the_restarts_and_the_goodput(way, capsys):
    with pytest.raises(Crash):
        way.train({7: crash})
    facts = way.facts()
    assert (facts["state"], facts["at_risk"]["checkpoint"]) == ("failed", 4)
    assert facts["step"] in (6, 7) and facts["metrics"]["loss"] == way.losses()[-1][1]
    way.train()
    facts = way.facts()
    assert (facts["step"], facts["restarts"], facts["problems"]) == (12, 1, [])
    spent = facts["goodput_seconds"]
    assert all(spent[name] > 0 for name in ("useful", "redone", "saving", "starting", "down"))
    assert command("status", way.folder) == command("report", way.folder) == 0
    assert "useful steps" in capsys.readouterr().out
    assert "useful steps" in (way.folder / "report.html").read_text()


def test_a_log_that_cannot_be_written_costs_no_step_and_the_next_start_completes_it(
    way, monkeypatch
):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(LocalLog, "append", no_space)
        patch.setattr(LocalLocation, "open_log", no_space)
        with pytest.raises(mp.MilepostError, match=r"incomplete.*No space.*same command"):
            way.train()
    assert way.saved_steps() == [4, 8, 12]
    assert_ends_as_if_undisturbed(way)
    assert not list(way.folder.rglob("*waiting*"))


@pytest.mark.parametrize("is_lost", [False, True], ids=["in place", "from the mirror"])
def test_going_back_abandons_the_later_steps_in_the_mirror_too(way, tmp_path, is_lost):
    with pytest.raises(Crash):
        way.go_back_and_crash(mirror=tmp_path / "far")
    assert (way.saved_steps(), way.logged_steps()) == ([4], [2, 4, 6])
    if is_lost:
        shutil.rmtree(way.folder)
    taken = []
    way.train({n: lambda n=n: taken.append(n) for n in range(13)}, mirror=tmp_path / "far")
    assert taken == list(range(5, 13))
    assert way.logged_steps() == EVERY_ROW


def test_a_new_machine_gets_the_log_and_the_earlier_attempts_from_the_mirror(way, tmp_path):
    for step in (7, 11):
        with pytest.raises(Crash):
            way.train({step: crash}, mirror=tmp_path / "far")
        shutil.rmtree(way.folder)
    way.train(mirror=tmp_path / "far")
    for side in (way, type(way)(tmp_path / "far")):
        assert side.logged_steps() == EVERY_ROW
        assert side.losses() == way.losses()
        assert side.facts()["restarts"] == 2


def test_a_state_that_could_not_be_resumed_is_refused_after_its_first_step(way):
    with pytest.raises(mp.UsageError, match=r"couldn't be resumed.*table"):
        way.train({2: pytest.fail}, net=ways.Resized)
    assert way.saved_steps() == []


# Stalls and trackers


@pytest.mark.slow
def test_a_stall_shows_in_the_status_and_its_time_out_ends_the_process(way, capfd):
    def hang_in_step_six():
        time.sleep(PATIENCE)

    def train():
        logging.getLogger("milepost").addHandler(logging.StreamHandler(sys.__stderr__))
        way.train({6: hang_in_step_six}, stall_timeout=2)

    assert in_a_child(train) == 1
    assert "in hang_in_step_six" in capfd.readouterr().err
    (job,) = way.facts()["jobs"].values()
    assert "stall_timeout ended it, as it had stalled for" in job["reason"]
    assert "in step 6" in job["reason"]
    assert_ends_as_if_undisturbed(way)
    assert way.facts()["goodput_seconds"]["stalled"] > 0


@pytest.mark.slow
def test_a_tracker_gets_each_step_once(way, monkeypatch, tmp_path):
    from tests.integrations.test_trackers import curve

    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))
    monkeypatch.setenv("MILEPOST_TRACKER_SECONDS", str(PATIENCE))
    with pytest.raises(Crash):
        way.train({7: crash}, to=("wandb",))
    way.train(to=("wandb",))
    sent = curve(way.trackers, "wandb", "train/loss")
    assert [step for step, _ in sent if step % 2 == 0] == EVERY_ROW
    assert dict(sent)[12] == dict(way.losses())[12]


# Exactness


def saved_rate(way):
    return mp.checkpoints(way.checkpoints)[-1].load("optimizer")["optimizer"]["param_groups"][0][
        "lr"
    ]


def other_points(count):
    """One sample in twenty is corrected."""
    points = Points(count)
    points.targets[7::20] += 1
    return points


class Negated(ways.Net):
    """Hides an edit from everything but the step that it changes."""

    def forward(self, x, y, index=None):
        return {"loss": -super().forward(x, y)["loss"]}


def stop_at_step_6(way, **options):
    with pytest.raises(mp.Interrupted):
        way.train({6: sending(signal.SIGTERM)}, **options)


def test_an_attribute_that_training_changes_is_resumed(way):
    stop_at_step_6(way, net=ways.Counting)
    straight = type(way)(way.folder.with_name("straight")).train(net=ways.Counting)
    torch.testing.assert_close(way.train(net=ways.Counting), straight, rtol=0, atol=0)


def test_an_edited_rate_is_refused_by_name_and_applies_once_it_is_allowed(way):
    stop_at_step_6(way)
    with pytest.raises(mp.MilepostError, match=r"(lr|rate) was 0.01 and is (now )?0.02"):
        way.train(rate=0.02)
    assert way.saved_steps()[-1] == 6
    way.train(rate=0.02, allow_change=["optimizer"])
    assert (way.saved_steps()[-1], saved_rate(way)) == (12, 0.02)
    way.train(rate=0.02)


def test_other_samples_are_refused_until_they_are_allowed(way):
    stop_at_step_6(way)
    with pytest.raises(mp.MismatchError, match=r'samples are other ones.*allow_change=\["data"\]'):
        way.train(points=other_points)
    assert way.saved_steps()[-1] == 6
    way.train(points=other_points, allow_change=["data"])
    assert way.saved_steps()[-1] == 12


@pytest.mark.parametrize("lenience", [{"allow_change": ["code"]}, {"exact": False}])
def test_a_redone_step_that_differs_stops_the_run_before_it_saves(way, lenience):
    with pytest.raises(Crash):
        way.train({7: crash})
    with pytest.raises(mp.MismatchError, match=r"Step [56] isn't what it was before the resume"):
        way.train(net=Negated)
    assert way.saved_steps()[-1] == 4
    way.train(net=Negated, **lenience)
    assert way.saved_steps()[-1] == 12
