import dataclasses
import json
import zlib

import pytest
import torch
from torch.testing import assert_close

import milepost as mp
from milepost.cli import main
from milepost.recipes import punctuator
from milepost.recipes.punctuator import Agreement, read_sentences, spell


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A short training on the built-in text, scored and exported."""
    run = tmp_path_factory.mktemp("punctuator")
    task = punctuator.Punctuator(width=32, layers=2, dropout=0.2, lr=6e-3)
    manager = mp.RunnerManager(
        dataclasses.replace(punctuator.experiment, task=task, steps=150), run
    )
    manager.run("trainer")
    manager.run("eval_dev", once=True)
    manager.run("decoder_dev", once=True)
    manager.export()
    return run


@pytest.mark.slow
def test_it_learns_to_beat_both_baselines(run):
    first, *_, last = mp.checkpoints(run / "train")
    scores = {name.removeprefix("decoder_dev/"): value for name, value in last.scores.items()}
    assert scores["eval_dev/log_pplx"] < first.scores["eval_dev/log_pplx"] / 2
    assert scores["restored/f1"] > scores["ends_only/f1"] + 0.05
    assert scores["ends_only/f1"] > scores["baseline/f1"] == 0
    assert scores["restored/accuracy"] > scores["baseline/accuracy"] > 0.5


@pytest.mark.slow
def test_the_decoders_lines_bear_out_its_score(run):
    lines = (run / "decoder_dev/decoder_out_00000150.jsonl").read_text().splitlines()
    right = []
    for row in map(json.loads, lines):
        assert list(row) == ["source", "prediction", "reference"]
        predicted, wanted = row["prediction"].split(), row["reference"].split()
        assert [word.lower().rstrip(",.?!:;") for word in predicted] == row["source"].split()
        right += [found == word for found, word in zip(predicted, wanted, strict=True)]
    accuracy = mp.checkpoints(run / "train")[-1].scores["decoder_dev/restored/accuracy"]
    assert sum(right) / len(right) == pytest.approx(accuracy, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [1, 200])
def test_the_exported_program_restores_a_new_sentence_of_any_length(run, repeats):
    folder = run / "inference_graphs"
    assert json.loads((folder / "export.json").read_text())["skipped"] == {}
    labels = json.loads((folder / "labels.json").read_text())
    words = ("the zebra is raised " * repeats + "by the object").split()
    ids = torch.tensor([[zlib.crc32(word.encode()) for word in words]])
    logits = torch.export.load(folder / "inference.pt2").module()(ids)
    assert logits["case"].shape[1] == len(words)
    assert labels["case"][logits["case"][0, 0].argmax()] == "capitalize"
    assert labels["mark"][logits["mark"][0, -1].argmax()] == "."


def test_padding_doesnt_change_an_answer():
    model = punctuator.Tagger(buckets=50, width=8, layers=3, dropout=0.5).eval()
    alone, padded = model(torch.tensor([[3, 4, 5]])), model(torch.tensor([[3, 4, 5, 0, 0]]))
    assert_close(padded["mark"][:, :3], alone["mark"])


def test_text_is_read_as_words_with_a_case_and_a_mark():
    sentences = read_sentences('A title\n\nÉmile said: "it\'s (not) 3.5 GB!" a b c d e f g h', 6)
    expected = ["A title", "Émile said: it's not 3.5 GB!", "a b c d e f", "g h"]
    assert [spell(sentence) for sentence in sentences] == expected


def test_f1_counts_capitals_and_marks_over_the_whole_set():
    agreement = Agreement()
    for prediction, reference in ("Yes; it is.", "Yes, it is."), ("no", "No!"):
        agreement.update(read_sentences(prediction, 9), read_sentences(reference, 9))
    expected = {"precision": 2 / 3, "recall": 2 / 5, "f1": 1 / 2, "accuracy": 2 / 4}
    assert agreement.compute() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b" \n", [], "is empty"),
        (b"One. Two.", [], "needs 10 sentences"),
        (b"no marks here " * 500, [], "no capitals or punctuation"),
        (b"Caf\xe9. " * 50, [], "--task.encoding"),
        (b"Fine. " * 50, ["--task.layers", "0"], "layers must be above 0"),
        (b"Fine. " * 50, ["--task.dropout", "1"], "dropout must be"),
    ],
    ids=["empty", "short", "bare", "encoding", "layers", "dropout"],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, capsys, text, options, message):
    (tmp_path / "text").write_bytes(text)
    command = ["train", "punctuator", f"{tmp_path}/run", "--task.text", f"{tmp_path}/text"]
    assert main([*command, *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
