"""Other libraries' objects in the state of a user's own loop."""

import datasets
import pytest
import torch
from accelerate import Accelerator
from omegaconf import OmegaConf
from torch.utils.data import DataLoader
from torchao.optim import AdamW4bit, AdamW8bit
from torchdata.stateful_dataloader import StatefulDataLoader

import milepost as mp
from tests.checkpoint.support import save
from tests.integrations import zoo
from tests.support import differences, train_until_crash
from tests.support import train as train_experiment

pytestmark = pytest.mark.filterwarnings("ignore")


def stream(**shuffling):
    rows = datasets.Dataset.from_dict({"i": list(range(200))}).to_iterable_dataset()
    return rows.shuffle(**shuffling, buffer_size=50) if shuffling else rows


class Batches:
    """A user's class around a stream, which passes on that stream's state."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows.iter(batch_size=1)

    def state_dict(self):
        return self.rows.state_dict()

    def load_state_dict(self, state):
        self.rows.load_state_dict(state)


class NumberedBatches(Batches):
    """Its count runs on through the epochs, and shows in the batches only now and then."""

    count = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.count += 1
            yield {"i": [batch["i"][0] + 1000 * (self.count // 50)]}

    def state_dict(self):
        return {"rows": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state["rows"])
        self.count = state["count"]


def test_a_config_is_restored_in_place_and_loads_as_plain_data(tmp_path):
    content = {"model": {"width": 8, "layers": [1, 2]}, "name": "w${model.width}", "later": "???"}
    checkpoint = save(tmp_path, {"config": OmegaConf.create(content)})
    live = OmegaConf.create({"model": {"width": 1, "layers": [], "old": 0}, "later": "???"})
    OmegaConf.set_struct(live, True)
    OmegaConf.set_readonly(live, True)
    inner = live.model
    checkpoint.restore({"config": live})
    assert (live.name, inner.width, OmegaConf.to_container(live)) == ("w8", 8, content)
    assert checkpoint.load() == {"config": content}


def test_low_bit_state_of_another_kind_is_a_mismatch(tmp_path):
    def build(kind, **options):
        model = torch.nn.Linear(64, 64, bias=False)
        return {"model": model, "optimizer": kind(model.parameters(), **options)}

    state = build(AdamW4bit)
    state["model"].weight.grad = torch.ones(64, 64)
    with torch.compiler.set_stance("force_eager"):
        state["optimizer"].step()
        checkpoint = save(tmp_path, state)
        assert checkpoint.load()["optimizer"]["state"][0]["exp_avg"].keys() >= {"codes", "scale"}
        with pytest.raises(mp.MismatchError, match=r"exp_avg\.scale is \[32\] there and \[64\]"):
            checkpoint.restore(build(AdamW4bit, block_size=64))
        with pytest.raises(mp.MismatchError, match="AdamW4bit there and AdamW8bit here"):
            checkpoint.restore(build(AdamW8bit))


def rows():
    return [{"i": i} for i in range(200)]


@pytest.mark.parametrize("stop", [7, 200])
@pytest.mark.parametrize(
    "build",
    [
        lambda: StatefulDataLoader(rows(), shuffle=True),
        lambda: StatefulDataLoader(stream(seed=0).map(dict)),
        lambda: DataLoader(stream()),
        lambda: stream(seed=0),
        stream,
        lambda: Batches(stream(seed=0)),
        lambda: Batches(stream()),
        lambda: mp.Loader(stream(seed=0), 1),
        lambda: Accelerator(cpu=True).prepare(DataLoader(rows(), shuffle=True)),
    ],
)
def test_other_libraries_data_resumes_exactly(tmp_path, build, stop):
    def read(folder, until):
        torch.manual_seed(0)
        state = {"data": build(), "seen": []}
        with mp.Checkpointer(folder, every=mp.Every(steps=100)) as saver:
            step = saver.resume(state)
            while True:
                for batch in state["data"]:
                    state["seen"].append((torch.as_tensor(batch["i"]).item(), torch.rand(1).item()))
                    saver.maybe_save(step := step + 1, state)
                    if step == until:
                        return state["seen"]

    read(tmp_path / "resumed", stop)
    assert read(tmp_path / "resumed", 220) == read(tmp_path / "straight", 220)


def test_the_trainer_resumes_a_prepared_loader(tmp_path):
    class Prepared(zoo.Workload):
        def build_data(self, split):
            return Accelerator(cpu=True).prepare(DataLoader(self.examples(split), 4, shuffle=True))

    experiment = mp.Experiment(Prepared(), 11, save=mp.Every(steps=3))
    train_experiment(experiment, tmp_path / "straight")
    train_until_crash(experiment, tmp_path / "resumed", 8)
    train_experiment(experiment, tmp_path / "resumed")
    assert differences(tmp_path / "straight", tmp_path / "resumed") == []


@pytest.mark.parametrize("stop", [1, 7, 20, 21, 33])
@pytest.mark.parametrize(
    "build",
    [
        lambda: DataLoader(stream(seed=0), 10),
        lambda: StatefulDataLoader(stream(seed=0), 10),
        lambda: StatefulDataLoader([{"i": i} for i in range(200)], 10, shuffle=True),
    ],
    ids=["stream", "torchdata over a stream", "torchdata"],
)
def test_the_trainer_sees_each_sample_once_in_each_epoch_and_in_a_new_order(tmp_path, build, stop):
    seen = []

    class Counting(zoo.Workload):
        def build_data(self, split):
            return build()

        def loss(self, model, batch):
            seen.extend(batch["i"].tolist())
            return model(torch.ones(8)).sum()

    experiment = mp.Experiment(Counting(), 60)
    for run, steps in [("resumed", stop), ("resumed", None), ("straight", None)]:
        train_experiment(experiment, tmp_path / run, steps)
    assert seen[:600] == seen[600:]
    assert sorted(seen[200:400]) == list(range(200)) and seen[:200] != seen[200:400]


@pytest.mark.parametrize("stop", [14, 75, 122])
@pytest.mark.parametrize("wrap", [Batches, NumberedBatches])
def test_a_shuffled_stream_in_a_users_class_resumes_exactly(tmp_path, wrap, stop):
    # Most samples are alike, so a resume that has lost the buffer can give the same last batches.
    rows = datasets.Dataset.from_dict({"i": [i * (i % 6 == 0) for i in range(60)]})
    seen = []

    class Counting(zoo.Workload):
        def build_data(self, split):
            return wrap(rows.to_iterable_dataset().shuffle(seed=0, buffer_size=10))

        def loss(self, model, batch):
            seen.extend(batch["i"])
            return model(torch.ones(8)).sum()

    experiment = mp.Experiment(Counting(), 130)
    for run, steps in [("resumed", stop), ("resumed", None), ("straight", None)]:
        train_experiment(experiment, tmp_path / run, steps)
    assert seen[:130] == seen[130:]


@pytest.mark.parametrize("wrap", [DataLoader, Batches])
def test_a_stream_that_is_shuffled_without_a_seed_is_refused_at_the_start(tmp_path, wrap):
    class Unseeded(zoo.Workload):
        def build_data(self, split):
            return wrap(stream(seed=None))

    with pytest.raises(mp.MismatchError, match="shuffled without a seed"):
        train_experiment(mp.Experiment(Unseeded(), 1), tmp_path)
