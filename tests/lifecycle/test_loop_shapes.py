"""Loops that count a loader's batches by themselves resume bit for bit, or are refused.

No run here leaves a trace to compare, as after a stop by a signal.
"""

import itertools
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import milepost as mp
from milepost.lifecycle.redone_steps import RedoneSteps
from tests.checkpoint.support import steps_in
from tests.lifecycle.test_exactness import (
    BATCHES,
    EPOCHS,
    LOADERS,
    STEPS,
    Noisy,
    Script,
    assert_resumes_exactly,
)
from tests.support import Crash

CUT = 3


@pytest.fixture(autouse=True)
def _without_traces(monkeypatch):
    monkeypatch.setattr(RedoneSteps, "_write", lambda _: None)


def assert_survives_many_crashes(tmp_path, loop, build, crashes=(2, 3, 4, 6)):
    def train(script):
        counts = {"epoch": 0}
        with script.resumed(data=(loader := build()), counts=counts):
            loop(script, loader, counts)
        return script.result

    expected = train(Script(tmp_path / "straight"))
    for step in crashes:  # One run is killed again and again.
        with pytest.raises(Crash):
            train(Script(tmp_path / "killed", step))
    torch.testing.assert_close(train(Script(tmp_path / "killed")), expected, rtol=0, atol=0)


def saved_epochs(counts):
    for epoch in range(counts["epoch"], EPOCHS):
        counts["epoch"] = epoch
        yield epoch


def accumulating_by_the_count(script, loader, counts):
    for epoch in saved_epochs(counts):
        for i, batch in enumerate(loader):
            script.model(batch + epoch).sum().backward()
            if (i + 1) % 3 == 0:
                script.optimizer.step()
                script.optimizer.zero_grad()
            script.end_step()


def scheduled_by_the_count_of_a_progress_bar(script, loader, _):
    for epoch in range(script.step // BATCHES, EPOCHS):
        for i, batch in enumerate(tqdm(loader, disable=True), 1):
            script.train(batch * (epoch * BATCHES + i))


def adding_its_own_offset(script, loader, _):
    while script.step < STEPS:
        done = script.step
        for i, batch in enumerate(loader):
            script.train(batch * (done + i))


def breaking_at_what_is_left(script, loader, _):
    while left := 7 - script.step:
        for i, batch in enumerate(loader, 1):
            script.train(batch)
            if i >= left:
                break


def sliced(script, loader, counts):
    for epoch in saved_epochs(counts):
        for batch in itertools.islice(loader, CUT):
            script.train(batch + epoch)


def sliced_by_what_is_left(script, loader, _):
    while script.step < 7:
        for batch in itertools.islice(loader, 7 - script.step):
            script.train(batch)


def sliced_again_and_again(script, loader, _):
    while script.step < STEPS:
        batches = iter(loader)
        while some := list(itertools.islice(batches, 2)):
            script.train(torch.cat(some))


def breaking_first(script, loader, _):
    for epoch in range(script.step // CUT, EPOCHS):
        for i, batch in enumerate(loader):
            if i == CUT:
                break
            script.train(batch + epoch)


def breaking_last(script, loader, counts):
    for epoch in saved_epochs(counts):
        for i, batch in enumerate(loader):
            script.train(batch + epoch)
            if i == CUT - 1:
                break


def by_the_remaining_epochs(script, loader, _):
    for _ in range(EPOCHS - script.step // BATCHES):
        for batch in loader:
            script.train(batch)


@pytest.mark.parametrize("kind", ["DataLoader", "Loader"])
@pytest.mark.parametrize(
    "loop",
    [
        accumulating_by_the_count,
        scheduled_by_the_count_of_a_progress_bar,
        adding_its_own_offset,
        breaking_at_what_is_left,
        sliced,
        sliced_by_what_is_left,
        sliced_again_and_again,
        breaking_first,
        breaking_last,
        by_the_remaining_epochs,
    ],
)
def test_a_loop_that_counts_by_itself_resumes(tmp_path, loop, kind):
    assert_survives_many_crashes(tmp_path, loop, LOADERS[kind])


@pytest.mark.parametrize("kind", ["DataLoader", "Loader"])
@pytest.mark.parametrize("crash", [2, BATCHES])
def test_a_loop_of_retries_is_not_taken_for_one_of_epochs(tmp_path, kind, crash):
    for attempt in range(2):
        script = Script(tmp_path, None if attempt else crash)
        with suppress(Crash), script.resumed(data=(loader := LOADERS[kind]())):
            for batch in loader:
                script.train(batch)
    assert script.step == BATCHES


@pytest.mark.parametrize("kind", ["DataLoader", "Loader"])
def test_a_cycle_is_refused_at_its_first_batch(tmp_path, kind):
    with Script(tmp_path).resumed(data=(loader := LOADERS[kind]())):
        batches = itertools.cycle(loader)
        with pytest.raises(mp.MismatchError, match=r"chain\.from_iterable"):
            next(batches)


def with_an_epochs_end(script, loader, first_epoch, end_schedule):
    schedule = torch.optim.lr_scheduler.StepLR(script.optimizer, 1, 0.5)
    with script.resumed(data=loader, schedule=schedule):
        for _ in range(first_epoch(script.step), EPOCHS):
            for batch in loader: script.train(batch)  # noqa: E701  # fmt: skip
            end_schedule(schedule)
    return script.result


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("kind", ["DataLoader", "Loader"])
def test_a_script_that_would_pass_over_an_epochs_end_is_told_how_not_to(tmp_path, kind):
    def train(folder, crash=None, first=lambda step: step // BATCHES, work=lambda s: s.step()):
        return with_an_epochs_end(Script(tmp_path / folder, crash), LOADERS[kind](), first, work)

    with pytest.raises(Crash):
        train("killed", BATCHES)
    with pytest.raises(mp.MismatchError, match=r"max\(step - 1, 0\) // len\(loader\)"):
        train("killed")
    found = train("killed", first=lambda step: max(step - 1, 0) // BATCHES)
    torch.testing.assert_close(found, train("straight"), rtol=0, atol=0)
    with pytest.raises(Crash):
        train("harmless", 2 * BATCHES, work=id)
    assert train("harmless", work=id)[0] == STEPS


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_scheduler_that_steps_before_an_epochs_loop_does_not_step_twice(tmp_path):
    def train(script):
        schedule = torch.optim.lr_scheduler.StepLR(script.optimizer, 1, 0.5)
        with script.resumed(data=(loader := LOADERS["DataLoader"]()), schedule=schedule):
            for _ in range(script.step // BATCHES, EPOCHS):
                schedule.step()
                for batch in loader:
                    script.train(batch)
        return script.result

    assert_resumes_exactly(tmp_path, train)


def test_a_rate_that_would_be_lowered_twice_is_refused_before_a_save(tmp_path):
    def train(script):
        with script.resumed(data=(loader := LOADERS["DataLoader"]())):
            for _ in range(script.step // BATCHES, EPOCHS):
                script.optimizer.param_groups[0]["lr"] *= 0.5
                for batch in loader:
                    script.train(batch)

    with pytest.raises(Crash):
        train(Script(tmp_path, 2))
    with pytest.raises(mp.MismatchError, match="changed the learning rate between resume"):
        train(Script(tmp_path))
    assert steps_in(tmp_path)[-1] == 2


@pytest.mark.slow
def test_a_validation_with_persistent_workers_draws_alike_in_every_process(tmp_path):
    def train(script):
        validation = DataLoader(Noisy(), 8, num_workers=1, persistent_workers=True)
        with script.resumed(data=(loader := LOADERS["DataLoader"]())):
            for _ in range(script.step // BATCHES, EPOCHS):
                for batch in loader:
                    script.train(batch)
                list(validation)
        return script.result

    assert_resumes_exactly(tmp_path, train, [BATCHES + 1])


def test_an_optimizer_that_is_left_out_is_refused_at_the_first_save(tmp_path):
    script = Script(tmp_path)
    optimizer = script.state.pop("optimizer")
    with pytest.raises(mp.UsageError, match="AdamW isn't in the state"), script.resumed():
        script.train(torch.ones(2, 4))
    assert optimizer.state and steps_in(tmp_path) == []


def test_a_new_loader_for_each_epoch_is_refused_before_any_save_in_it(tmp_path):
    script = Script(tmp_path)
    with pytest.raises(mp.UsageError, match="1 batches into"), script.resumed(data=DataLoader([0])):
        script.state["data"] = loader = DataLoader(Noisy(), 2, shuffle=True)
        for batch in loader:
            script.train(batch)
    assert steps_in(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("is_stateful", [False, True])
def test_accelerate_resumes_in_the_middle_of_an_accumulation(tmp_path, is_stateful):
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState, GradientState

    def train(script):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        settings = DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
        accelerator = Accelerator(
            cpu=True, gradient_accumulation_steps=3, dataloader_config=settings
        )
        optimizer, loader = accelerator.prepare(script.optimizer, LOADERS["DataLoader"]())
        with script.resumed(data=loader, optimizer=optimizer):
            for epoch in range(script.step // BATCHES, EPOCHS):
                for batch in loader:
                    with accelerator.accumulate(script.model):
                        accelerator.backward(script.model(batch + epoch).square().mean())
                        optimizer.step()
                        optimizer.zero_grad()
                    script.end_step()
        return script.result

    expected = train(Script(tmp_path / "straight"))
    for step in (1, 4, 6, 7):
        with pytest.raises(Crash):
            train(Script(tmp_path / str(step), step))
        torch.testing.assert_close(train(Script(tmp_path / str(step))), expected, rtol=0, atol=0)
