import itertools
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import milepost as mp
from milepost.check import experiment_check as check
from milepost.check.probe_runs import run_probe
from milepost.run.directory import RunDirectory
from tests.support import command, exit_code, fork
from tests.tasks import Points, Regress

CALLS = itertools.count(1)
TEMPERATURE = [1.0]


class Tempered(torch.nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.temperature = 1
        self.register_state_dict_post_hook(Tempered.note_temperature)

    def on_step(self, result):
        self.temperature = 2

    def note_temperature(self, state, prefix, metadata):
        """A checkpoint keeps a state dict's metadata, and a file of weights doesn't."""
        metadata["temperature"] = self.temperature

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.temperature = metadata.get("temperature", 1)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Drifting(Points):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"y": torch.tensor([float(next(CALLS))])}


class Unseeded(Points):
    """Only its first sample differs from one run to the next."""

    def __getitem__(self, index):
        noise = {} if index else {"y": torch.tensor([np.random.default_rng().random()])}
        return super().__getitem__(index) | noise


class Forgetful(torch.optim.SGD):
    def step(self):
        for _ in range(next(CALLS)):
            super().step()


@dataclass(frozen=True)
class Flawed(Regress):
    flaw: str = ""

    def build_data(self, split):
        if self.flaw == "first batch":
            return mp.Loader(Unseeded(8), 2, shuffle=False)
        return mp.Loader(Drifting(8), 2) if self.flaw == "data" else super().build_data(split)

    def build_optimizer(self, model):
        return (Forgetful if self.flaw == "optimizer" else torch.optim.Adam)(
            model.parameters(), 0.01
        )

    def on_step(self, result):
        TEMPERATURE[0] = 2.0 if self.flaw == "sidecar" else 1.0

    def evaluate(self, model, batch):
        if self.flaw == "unscorable":
            raise KeyError("dev")
        if self.flaw == "evaluation":
            model[0].bias.add_(1)
        factors = {"sidecar": TEMPERATURE[0], "export": getattr(model, "temperature", 1)}
        loss = super().loss(model, batch).loss * factors.get(self.flaw, 1)
        return {"loss": loss, "clock": time.time()}

    def build_model(self):
        return Tempered(*super().build_model())

    def loss(self, model, batch):
        if self.flaw == "generator" and next(CALLS) == 1:
            torch.rand(1)
        factors = {"weights": lambda: next(CALLS), "unseeded": np.random.default_rng().random}
        return super().loss(model, batch).loss * factors.get(self.flaw, lambda: 1)()


flawed = mp.Experiment(Flawed(), 100)


@pytest.mark.slow
def test_the_command_passes_an_exact_experiment_through_real_kills(capsys, tmp_path):
    assert command("check", f"{__name__}:flawed", "--length", 4, "--mirror", tmp_path / "far") == 0
    assert not (tmp_path / "far").exists()
    out = capsys.readouterr().out
    assert "Exact: killed and resumed after steps 1, 2, 4, the run matches" in out
    assert "a sidecar and the exported weights give the trainer's own scores" in out


def probe(experiment, folder, job, options):
    run_probe(experiment, RunDirectory(folder), job, **options)


class Forked:
    """A job's process that starts with torch loaded, which saves a quarter of a minute a check."""

    is_running = False

    def __init__(self, run, origin, job, threads, options, entry):
        experiment = check.provenance.load(origin.source, origin.overrides)
        self._code = exit_code(fork(probe, experiment, run.root.path, job, options))

    def send(self, number):
        pass

    def finish(self):
        return mp.MilepostError("The probe failed.") if self._code else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "verdict"),
    [
        ("data", "step 2 differs in the data. The data has a position or randomness"),
        ("generator", 'step 2 differs in state["model"]. It has drawn other random numbers'),
        ("weights", 'step 2 differs in state["model"]. Something that training changes'),
        ("optimizer", "The gradients are equal, so the optimizer has state"),
        ("unseeded", "Two straight runs already differ at step 1"),
        ("evaluation", "in place differs from one without at step 3"),
        ("sidecar", "in a sidecar. The score depends on something that training has set"),
        ("export", "from the exported weights. The score depends on something that a file"),
    ],
)
def test_it_names_the_first_step_the_part_and_the_likely_cause(flaw, verdict, monkeypatch, capsys):
    monkeypatch.setattr(check, "JobProcess", Forked)
    assert command("check", f"{__name__}:flawed", "--length", 4, "--task.flaw", flaw) == 1
    assert verdict in capsys.readouterr().out


def test_an_experiment_that_cannot_be_scored_passes_and_is_told_so(monkeypatch, capsys):
    monkeypatch.setattr(check, "JobProcess", Forked)
    assert command("check", f"{__name__}:flawed", "--length", 2, "--task.flaw", "unscorable") == 0
    assert "Scoring isn't checked, since it fails" in capsys.readouterr().out


staged = mp.Experiment(
    mp.Progressive([mp.Stage(Flawed(), 1000), mp.Stage(Flawed(), 1000)]),
    early_stop=mp.EarlyStop(),
    export=mp.Exporting(best=True),
)


@pytest.mark.slow
def test_every_stage_is_reached_and_killed_in(monkeypatch, capsys):
    monkeypatch.setattr(check, "JobProcess", Forked)
    line = ["check", f"{__name__}:staged", "--length", 4]
    assert command(*line) == 0
    assert command(*line, "--task.stages.1.task.flaw", "weights") == 1
    assert "from step 6, step 7 differs" in capsys.readouterr().out


@pytest.mark.slow
def test_the_first_batch_of_a_later_stage_is_compared_too(monkeypatch, capsys):
    monkeypatch.setattr(check, "JobProcess", Forked)
    flaw = ["--task.stages.1.task.flaw", "first batch"]
    assert command("check", f"{__name__}:staged", "--length", 4, *flaw) == 1
    assert "differ at step 5, in the data" in capsys.readouterr().out
