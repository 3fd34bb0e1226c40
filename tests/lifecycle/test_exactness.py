"""An ordinary script resumes bit for bit with its own loader and objects, or is refused by name."""

import argparse
import collections
import itertools
import random
import threading
import time
import weakref
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset

import milepost as mp
from milepost.lifecycle import implicit_state
from milepost.runtime.memory import gc_paused
from tests.checkpoint.support import steps_in
from tests.support import Crash

BATCHES, EPOCHS = 4, 3
STEPS = BATCHES * EPOCHS


class Noisy(Dataset):
    def __init__(self, shift=0):
        self.rows = torch.arange(32.0).view(8, 4).cos() + shift

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 0.1 * (torch.rand(4) + random.random() + np.random.rand())


class Augmented(Noisy):
    def __init__(self):
        super().__init__()
        self.noise = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rows[index] + self.noise.random()


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in torch.randperm(8).tolist())


class Batches:
    def __iter__(self):
        yield from Noisy().rows[torch.randperm(8)].split(2)

    def __len__(self):
        return BATCHES


class Script:
    """The parts of a small training, which crashes once step `crash_at` has ended."""

    def __init__(self, folder, crash_at=None, *, net=None, lr=0.05, every=1, **options):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        layers = nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 1)
        self.model = net() if net else nn.Sequential(*layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        self.state = {"model": self.model, "optimizer": self.optimizer}
        self.saver = mp.Checkpointer(folder, every=mp.Every(steps=every), **options)
        self.crash_at, self.step = crash_at, 0

    @contextmanager
    def resumed(self, **parts):
        self.state |= parts
        with self.saver:
            self.step = self.saver.resume(self.state)
            yield self

    def learn(self, batch, scale=1):
        self.optimizer.zero_grad()
        (scale * self.model(batch).square().mean()).backward()
        self.optimizer.step()

    def end_step(self):
        self.step += 1
        self.saver.maybe_save(self.step, self.state)
        if self.step == self.crash_at:
            raise Crash

    def train(self, batch):
        self.learn(batch)
        self.end_step()

    @property
    def result(self):
        return self.step, self.model.state_dict()


def assert_resumes_exactly(tmp_path, train, crashes=(3, 4, 8), **options):
    expected = train(Script(tmp_path / "straight", **options))
    for step in crashes:
        with pytest.raises(Crash):
            train(Script(tmp_path / str(step), step, **options))
        for _ in range(2):  # The second time, the run is over.
            found = train(Script(tmp_path / str(step), **options))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def without_data(script):
    with script.resumed():
        while script.step < STEPS:
            script.train(torch.randn(2, 4) + random.random() + np.random.rand())
    return script.result


# Loaders and epochs

LOADERS = {
    "DataLoader": lambda: DataLoader(Noisy(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 2, True, generator=torch.Generator()),
    "own class": Batches,
    "Loader": lambda: mp.Loader(Augmented(), 2, shuffle=True),
}


def by_steps(script, loader):
    with script.resumed(data=loader):
        while script.step < STEPS:
            for batch in loader:
                script.train(batch)
    return script.result


def by_an_iterator(script, loader):
    with script.resumed(data=loader):
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        while script.step < STEPS:
            script.train(next(batches) + torch.randn(4))
    return script.result


def by_dividing_the_step(script, loader):
    with script.resumed(data=loader):
        for epoch in range(script.step // len(loader), EPOCHS):
            for batch in loader:
                script.train(batch * (1 + epoch))
    return script.result


def by_a_saved_epoch(script, loader):
    schedule, counts = lr_scheduler.StepLR(script.optimizer, 1, 0.5), {"epoch": 1}
    with script.resumed(data=loader, schedule=schedule, counts=counts):
        for epoch in range(counts["epoch"], EPOCHS + 1):
            counts["epoch"] = epoch
            for batch in loader:
                script.train(batch)
            schedule.step()
    return script.result


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("loop", [by_steps, by_an_iterator, by_dividing_the_step, by_a_saved_epoch])
@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_resumes_however_the_script_counts_its_epochs(tmp_path, kind, loop):
    assert_resumes_exactly(tmp_path, lambda script: loop(script, LOADERS[kind]()))


@pytest.mark.slow
@pytest.mark.parametrize("data", [Noisy, Stream])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_resumes_with_any_workers(tmp_path, data, workers):
    def train(script):
        steps = by_steps(script, DataLoader(data(), 2, num_workers=workers))
        return steps[1]

    assert_resumes_exactly(tmp_path, train, crashes=[3, 8])


@pytest.mark.slow
def test_a_shuffled_stream_loses_no_sample(tmp_path):
    import datasets

    def train(script):
        rows = datasets.Dataset.from_dict({"x": Noisy().rows.repeat(3, 1)[:STEPS].tolist()})
        stream = rows.to_iterable_dataset(2).shuffle(seed=0, buffer_size=5)
        with script.resumed(data=stream):
            for row in stream if script.step < STEPS else ():
                script.train(torch.tensor(row["x"]))
        return script.result

    assert_resumes_exactly(tmp_path, train, crashes=[3])


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_that_is_opened_anew_in_each_step_resumes(tmp_path, kind):
    def train(script):
        with script.resumed(data=(loader := LOADERS[kind]())):
            while script.step < STEPS:
                script.train(next(iter(loader)))
        return script.result

    assert_resumes_exactly(tmp_path, train)


def test_a_look_at_one_batch_before_the_loop_takes_none_from_it(tmp_path):
    def train(script):
        loader = LOADERS["DataLoader"]()
        with script.resumed(data=loader):
            assert next(iter(loader)).shape == (2, 4)
            for epoch in range(script.step // BATCHES, EPOCHS):
                for batch in loader:
                    script.train(batch + epoch)
        return script.result

    assert_resumes_exactly(tmp_path, train)


def test_an_iterable_object_keeps_its_contents_too(tmp_path):
    class Memory:
        def __init__(self):
            self.rows = []

        def __iter__(self):
            return iter(self.rows)

    def train(script):
        with script.resumed(memory=(memory := Memory())):
            while script.step < STEPS:
                memory.rows.append(torch.randn(4))
                script.train(torch.stack(list(memory)))
        return script.result

    assert_resumes_exactly(tmp_path, train)


def test_a_part_that_joins_the_state_later_costs_the_others_nothing(tmp_path):
    def train(script):
        loader, parts = LOADERS["DataLoader"](), {"spare": nn.Identity()}
        with script.resumed(data=loader):
            while script.step < STEPS:
                for batch in loader:
                    script.state |= parts if script.step > 1 else {}
                    script.train(batch)
        return script.result

    assert_resumes_exactly(tmp_path, train, net=Annealed)


def test_a_loader_that_no_resume_has_seen_is_refused_at_a_save(tmp_path):
    loader = LOADERS["DataLoader"]()
    with mp.Checkpointer(tmp_path) as saver, pytest.raises(mp.UsageError, match="Call resume"):
        for step, _ in enumerate(loader):
            saver.save(step, {"data": loader})


def test_a_loader_and_its_class_are_as_they_were_after_the_close(tmp_path):
    before = DataLoader.__iter__
    by_steps(Script(tmp_path), LOADERS["DataLoader"]())
    assert DataLoader.__iter__ is before


@pytest.mark.parametrize("kind", ["DataLoader", "Loader"])
def test_a_loader_is_freed_without_the_garbage_collector(tmp_path, kind):
    def train(name):
        by_steps(Script(tmp_path / name), loader := LOADERS[kind]())
        return weakref.ref(loader)

    train("first")  # torch's late imports keep the frames that they were called from.
    with gc_paused():
        assert train("second")() is None


def test_a_loader_outside_the_state_is_refused_at_the_first_save_in_mid_epoch(tmp_path):
    def train(script):
        with script.resumed():
            for batch in DataLoader(Noisy(), 2):
                script.train(batch)

    with pytest.raises(mp.UsageError, match=r'3 batches into a DataLoader .* state\["data"\]'):
        train(Script(tmp_path / "a", every=3))
    assert steps_in(tmp_path / "a") == []
    train(Script(tmp_path / "b", every=BATCHES))
    train(Script(tmp_path / "c", every=3, exact=False))
    assert steps_in(tmp_path / "c") == [3, 4]


def test_an_evaluation_that_is_left_early_or_follows_the_save_changes_nothing(tmp_path):
    def train(script):
        loader, held_out = LOADERS["DataLoader"](), DataLoader(Noisy(), 2)
        with script.resumed(data=loader):
            noise = torch.randn(4)
            while script.step < STEPS:
                for batch in loader:
                    script.train(batch)
                    script.model(next(iter(held_out)) + noise)
        return script.result

    assert_resumes_exactly(tmp_path, train, crashes=[5, 8], every=3)


class Reshuffling:
    def __init__(self):
        self.order, self.epoch = list(range(8)), 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)

    def __len__(self):
        return 8


class Sharded(Noisy):
    shard = rows_of_shard = None

    def __getitem__(self, index):
        if self.shard != index // 4:
            self.shard, self.rows_of_shard = index // 4, list(self.rows[index // 4 * 4 :])
        return self.rows_of_shard[index % 4]


@pytest.mark.parametrize("data", [Noisy, Sharded])
def test_a_sampler_that_changes_as_it_opens_and_a_dataset_with_a_cache_resume(tmp_path, data):
    def train(script):
        return by_dividing_the_step(script, DataLoader(data(), 2, sampler=Reshuffling()))

    assert_resumes_exactly(tmp_path, train, crashes=[3, 4, 6])


class Fading(Noisy):
    """Its samples depend on how many have been read."""

    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index) / self.reads


def test_a_dataset_that_counts_its_reads_resumes(tmp_path):
    def train(script):
        with script.resumed(data=(loader := DataLoader(Fading(), 2, shuffle=True))):
            for _ in range(script.step // BATCHES, EPOCHS):
                for batch in loader:
                    script.train(batch)
        return script.result

    assert_resumes_exactly(tmp_path, train)


def test_a_loader_that_is_cycled_by_hand_outlasts_the_epochs_of_another(tmp_path):
    def train(script):
        main, other = LOADERS["DataLoader"](), DataLoader(Noisy(), 3, shuffle=True)
        with script.resumed(data=main, other=other):
            batches = iter(other)
            for epoch in range(script.step // BATCHES, EPOCHS):
                for batch in main:
                    if (more := next(batches, None)) is None:
                        more = next(batches := iter(other))
                    script.train(batch + more[0] + epoch)
        return script.result

    assert_resumes_exactly(tmp_path, train, crashes=[4, 6, 7, 8])


def test_a_look_and_a_validation_before_each_epochs_loop_change_nothing(tmp_path):
    def train(script):
        with script.resumed(data=(loader := LOADERS["DataLoader"]())):
            for epoch in range(script.step // BATCHES, EPOCHS):
                assert len(next(iter(loader))) == 2 and list(DataLoader(Noisy()))
                for batch in loader:
                    script.train(batch + epoch)
        return script.result

    assert_resumes_exactly(tmp_path, train, crashes=[3, 6])


@pytest.mark.parametrize("kind", [torch.as_tensor, np.asarray])
def test_a_slice_of_the_data_that_the_loop_replaces_is_not_written_through(tmp_path, kind):
    def train(script):
        rows = kind(Noisy().rows)
        with script.resumed(loop=(loop := {"batch": rows[:2]})):
            while script.step < STEPS:
                script.learn(torch.as_tensor(loop["batch"]))
                loop["batch"] = rows[script.step % 7 :][:2]
                script.end_step()
        return script.result, rows

    assert_resumes_exactly(tmp_path, train)


# State that nobody has listed


@pytest.mark.parametrize("in_the_manifest", [0, 1])
def test_the_global_generators_need_no_part(tmp_path, monkeypatch, in_the_manifest):
    monkeypatch.setattr(implicit_state, "_RANKS_IN_THE_MANIFEST", in_the_manifest)
    assert_resumes_exactly(tmp_path, without_data)
    assert mp.checkpoints(tmp_path / "3")[-1].parts == ["model", "optimizer"]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_are_saved_only_while_they_wait_for_a_step(tmp_path, set_to_none):
    def train(script):
        with script.resumed():
            while script.step < STEPS:
                script.model(torch.randn(2, 4)).square().mean().backward()
                if is_update := script.step % 3 == 2:
                    script.optimizer.step()
                script.end_step()
                if is_update:
                    script.optimizer.zero_grad(set_to_none)
        return script.result

    assert_resumes_exactly(tmp_path, train, keep=mp.Keep(last=None))
    sizes = {found.step: found.nbytes for found in mp.checkpoints(tmp_path / "straight")}
    assert sizes[6] < sizes[7] == sizes[8]


class Annealed(nn.Sequential):
    calls = 0

    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.noise, self.history = np.random.default_rng(), []
        self.noise.bit_generator.state = np.random.default_rng(1).bit_generator.state
        self.register_buffer("mean", torch.zeros(4), persistent=False)
        self.log_folder, self.last_time, self.report = str(id(self)), time.time(), None

    def forward(self, x):
        self.calls += 1
        self.mean += x.mean(0)
        self.history.append(self.noise.random())
        self[1].p *= 0.9
        self.last_time, self.report = time.time(), lambda: None
        if self.calls == 2:
            self[0].requires_grad_(False)
        if self.calls == 7:
            self[1].eval()
        return super().forward(x - self.mean) * sum(self.history) / self.calls


def test_what_training_changes_in_a_module_comes_back_and_nothing_else(tmp_path):
    assert_resumes_exactly(tmp_path, without_data, net=Annealed)
    script = Script(tmp_path / "3", net=Annealed)
    built = script.model.log_folder, script.model.last_time, None
    with script.resumed():
        assert script.model.calls == STEPS
        assert (script.model.log_folder, script.model.last_time, script.model.report) == built


class LazilyHooked(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Linear(8, 1))
        self.hooks_installed = False

    def forward(self, x):
        if not self.hooks_installed:
            self[0].register_forward_hook(lambda _module, _inputs, output: output.tanh())
            self.hooks_installed = True
        return super().forward(x)


def test_hooks_that_a_first_pass_installs_are_installed_again(tmp_path):
    assert_resumes_exactly(tmp_path, without_data, net=LazilyHooked)


def test_a_save_in_the_middle_of_an_evaluation_resumes_in_training_mode(tmp_path):
    def train(script):
        with script.resumed():
            while script.step < STEPS:
                script.learn(torch.randn(2, 4))
                script.model[1].eval()
                script.end_step()
                script.model.train()
        return script.result

    assert_resumes_exactly(tmp_path, train, crashes=[3])


@pytest.mark.parametrize(("allowed", "expected"), [((), 2), (["threads"], 1)])
def test_a_run_on_a_cpu_keeps_its_threads(tmp_path, allowed, expected):
    before = torch.get_num_threads()
    try:
        for threads in (2, 1):
            torch.set_num_threads(threads)
            without_data(Script(tmp_path, allow_change=allowed))
        assert torch.get_num_threads() == expected
    finally:
        torch.set_num_threads(before)


def test_a_second_checkpointer_with_an_earlier_step_leaves_the_generators_alone(tmp_path):
    def train(script):
        with script.resumed(), mp.Checkpointer(f"{script.saver.directory}-best") as best:
            best.resume(spare := {"weights": torch.zeros(1)})
            while script.step < STEPS:
                if script.step == 1:
                    best.save(1, spare)
                script.train(torch.randn(2, 4))
        return script.result

    assert_resumes_exactly(tmp_path, train, crashes=[4])


# Plain objects

Transition = collections.namedtuple("Transition", "state reward")


@dataclass
class Episode:
    steps: int = 0


class Replay:
    __slots__ = ("__dict__", "episode")

    def __init__(self, folder, gamma=0.9):
        self.memory, self.seen, self.episode = collections.deque(maxlen=5), set(), None
        self.folder, self.gamma, self.lock, self.order = folder, gamma, threading.Lock(), None
        self.table = np.arange(8.0).reshape(2, 4)
        self.row, self.itself = self.table[0], self

    def sample(self):
        self.order, self.episode = self.order or random.Random(3), self.episode or Episode()
        self.episode.steps += 1
        self.row = self.row * self.gamma + self.table[0]
        self.memory.append(Transition(self.row / 10, self.episode.steps))
        self.seen.add(self.episode.steps % 7)
        chosen = self.order.choice(self.memory)
        return torch.tensor(chosen.state / chosen.reward / len(self.seen)).float()


def with_a_replay(script, **options):
    replay = Replay(f"scratch-{time.time()}", **options)
    memory, lock, folder = replay.memory, replay.lock, replay.folder
    with script.resumed(replay=replay):
        assert (replay.memory, replay.lock, replay.folder) == (memory, lock, folder)
        assert replay.itself is replay and replay.memory is memory
        while script.step < STEPS:
            script.train(replay.sample())
    return script.result


def test_a_plain_object_is_restored_in_place_and_keeps_its_handles(tmp_path):
    assert_resumes_exactly(tmp_path, with_a_replay)


@pytest.mark.slow
def test_a_gymnasium_environment_resumes_in_mid_episode(tmp_path):
    import gymnasium

    def train(script):
        env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
        env.action_space.seed(0)
        seen = {"observation": env.reset(seed=0)[0]}
        with script.resumed(env=env, seen=seen):
            while script.step < 60:
                seen["observation"], _, is_over, *_ = env.step(env.action_space.sample())
                if is_over:
                    seen["observation"] = env.reset()[0]
                script.train(torch.tensor(seen["observation"]))
        return script.result, list(env.length_queue)

    assert_resumes_exactly(tmp_path, train, crashes=[7, 41], every=5)


def test_a_key_that_was_added_since_the_save_keeps_its_value_and_a_removed_one_stays_away(tmp_path):
    with mp.Checkpointer(tmp_path) as saver:
        saver.resume(state := {"loop": {"best": 9.0, "warming_up": True}})
        state["loop"] = {"best": 0.5}
        saver.save(1, state)
    with mp.Checkpointer(tmp_path) as saver:
        saver.resume({"loop": (loop := {"best": 9.0, "warming_up": True, "tokens": 0})})
    assert loop == {"best": 0.5, "tokens": 0}


# What is known to be missing


def test_a_scheduler_that_is_left_out_is_refused_before_the_first_step(tmp_path):
    script = Script(tmp_path)
    lr_scheduler.StepLR(script.optimizer, 1)
    with pytest.raises(mp.UsageError, match=r'state\["schedule"\] = scheduler'):
        without_data(script)


def test_an_optimizers_state_dict_is_refused_in_its_place(tmp_path):
    script = Script(tmp_path)
    script.state["optimizer"] = script.optimizer.state_dict()
    with pytest.raises(mp.UsageError, match="Give the optimizer itself"):
        without_data(script)


# Edits


def with_a_schedule(script, length=STEPS):
    schedule = lr_scheduler.CosineAnnealingLR(script.optimizer, length)
    with script.resumed(schedule=schedule):
        while script.step < STEPS - 2:
            script.learn(torch.randn(2, 4))
            schedule.step()
            script.end_step()
    return script.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    ("name", "lr", "length", "message"),
    [("optimizer", 0.01, STEPS, "lr was 0.05 and is 0.01"), ("schedule", 0.05, 30, "T_max was 12")],
)
def test_an_edited_rate_or_schedule_is_refused_or_applied_in_full(
    tmp_path, name, lr, length, message
):
    with pytest.raises(Crash):
        with_a_schedule(Script(tmp_path / "a", 5, every=4))
    with pytest.raises(mp.MismatchError, match=rf'{message}.*allow_change=\["{name}"\]'):
        with_a_schedule(Script(tmp_path / "a", lr=lr), length)
    rate = with_a_schedule(Script(tmp_path / "a", lr=lr, allow_change=[name]), length)
    assert rate == with_a_schedule(Script(tmp_path / "b", lr=lr), length)
    assert rate == with_a_schedule(Script(tmp_path / "a", lr=lr), length)


def test_an_edited_setting_of_a_part_is_refused_or_applied(tmp_path):
    with_a_replay(Script(tmp_path))
    with pytest.raises(mp.MismatchError, match=r"replay.gamma was 0.9 and is 0.5"):
        with_a_replay(Script(tmp_path), gamma=0.5)
    with_a_replay(script := Script(tmp_path, allow_change=["replay"]), gamma=0.5)
    assert (script.state["replay"].gamma, script.state["replay"].episode.steps) == (0.5, STEPS)


def test_a_name_a_time_and_a_drawn_seed_are_restored_and_are_no_edit(tmp_path):
    first = {"run": "a1", "began": time.time(), "start": time.time_ns(), "seed": 5}
    for facts in (
        dict(first),
        {"run": "b2", "began": time.time() + 9, "start": time.time_ns(), "seed": 6},
    ):
        (script := Script(tmp_path)).state["facts"] = facts
        without_data(script)
        assert facts == first


class Average:
    def __init__(self, decay):
        self.decay = decay

    def state_dict(self):
        return {"decay": self.decay}

    def load_state_dict(self, state):
        self.decay = state["decay"]

    def __getattr__(self, name):
        """As a model of diffusers does, it fails for a name that it lacks."""
        if name == "__iter__":
            raise KeyError(name)
        raise AttributeError(name)


def with_settings(script, decay=0.9, **edits):
    settings = {"loss": "mse", "lora_rank": 4, "epochs": 3, "print_freq": 5, "device": "cpu"}
    script.state |= {"args": argparse.Namespace(**settings | edits), "average": Average(decay)}
    without_data(script)
    return vars(script.state["args"]) | script.state["average"].state_dict()


@pytest.mark.parametrize(
    ("edit", "path"),
    [
        ({"loss": "l1"}, "args.loss"),
        ({"lora_rank": 8}, "args.lora_rank"),
        ({"decay": 0.5}, "average.decay"),
    ],
)
def test_an_edited_word_or_number_is_refused_by_its_path_or_applied(tmp_path, edit, path):
    with_settings(Script(tmp_path))
    with pytest.raises(mp.MismatchError, match=rf'allow_change=\["{path}"\]'):
        with_settings(Script(tmp_path), **edit)
    assert edit.items() <= with_settings(Script(tmp_path, allow_change=[path]), **edit).items()


def test_a_setting_that_no_step_depends_on_keeps_its_new_value(tmp_path):
    with_settings(Script(tmp_path))
    edit = {"epochs": 5, "print_freq": 1, "device": "cuda"}
    assert edit.items() <= with_settings(Script(tmp_path), **edit).items()


def test_a_tensor_that_the_user_has_hung_on_a_stock_module_comes_back(tmp_path):
    def train(script):
        script.model.center = torch.zeros(4)
        with script.resumed():
            while script.step < STEPS:
                script.model.center = script.model.center.lerp(torch.randn(4), 0.5)
                script.train(script.model.center.expand(2, 4))
        return script.result

    assert_resumes_exactly(tmp_path, train)


def test_a_new_part_starts_as_it_is_built_once_that_is_allowed(tmp_path):
    without_data(Script(tmp_path))
    with pytest.raises(mp.MismatchError, match="no part 'average'"):
        Script(tmp_path).resumed(average=nn.Linear(1, 1)).__enter__()
    with Script(tmp_path, allow_change=["average"]).resumed(average=nn.Linear(1, 1)) as script:
        assert script.step == STEPS


def test_objects_that_have_trained_can_resume_again_in_the_same_process(tmp_path):
    script = Script(tmp_path, 7, every=4)
    with pytest.raises(Crash):
        with_a_schedule(script)
    with mp.Checkpointer(tmp_path) as saver:
        assert saver.resume(script.state) == 4


# Steps that are redone


def edited(script, shift=0, scale=1, decay=0.9, draws=0, wobble=0):
    """Its `shift` lies in the collate function, which the record of the build doesn't see."""
    loader = DataLoader(Noisy(), 2, collate_fn=lambda samples: torch.stack(samples) + shift)
    with script.resumed(data=loader):
        for batch in itertools.islice(itertools.chain(loader, loader), 8 - script.step):
            script.optimizer.param_groups[0]["lr"] = 0.05 * decay**script.step
            script.learn(batch * (1 + wobble), scale)
            torch.rand(draws)
            script.end_step()


@pytest.mark.parametrize(
    ("edit", "difference", "name"),
    [
        ({"shift": 1}, "its data differs", "data"),
        ({"decay": 0.8}, "its learning rate differs", "optimizer"),
        ({"draws": 1}, "it has drawn other random numbers", "code"),
        ({"scale": -9}, "it has changed the weights otherwise", "code"),
    ],
)
def test_a_redone_step_that_differs_stops_the_run_before_it_saves(tmp_path, edit, difference, name):
    with pytest.raises(Crash):
        edited(Script(tmp_path, 7, every=5))
    with pytest.raises(mp.MismatchError, match=rf'Step 6 .*{difference}.*\["{name}"\]'):
        edited(Script(tmp_path), **edit)
    assert steps_in(tmp_path) == [5]
    edited(Script(tmp_path, every=5, allow_change=[name]), **edit)
    assert steps_in(tmp_path) == [5, 8]


def test_rounding_stops_no_run(tmp_path):
    with pytest.raises(Crash):
        edited(Script(tmp_path, 7, every=5))
    edited(Script(tmp_path, every=5), wobble=1e-3)
    assert steps_in(tmp_path) == [5, 8]


# The end


@pytest.mark.parametrize("has_with", [True, False])
def test_a_loop_that_ends_well_has_its_last_step_saved(tmp_path, has_with):
    saver = mp.Checkpointer(tmp_path, every=mp.Every(seconds=600))
    for step in (1, 2, 3):
        saver.maybe_save(step, {"weight": torch.tensor(step)}, {"loss": 1 / step})
    saver.__enter__().__exit__(None, None, None) if has_with else saver.close()
    (saved,) = mp.checkpoints(tmp_path)
    assert (saved.step, saved.load()["weight"], saved.scores) == (3, 3, {"loss": 1 / 3})


def test_weights_that_have_moved_on_are_not_saved_under_the_last_step(tmp_path, caplog):
    with Script(tmp_path, every=2).resumed() as script:
        for _ in range(3):
            script.train(torch.ones(4))
        script.learn(torch.ones(4))
    assert steps_in(tmp_path) == [2] and "the end of this loop isn't saved" in caplog.text
