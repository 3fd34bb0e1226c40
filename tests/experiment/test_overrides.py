import enum
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import milepost as mp
from milepost.experiment.config import params
from milepost.experiment.config.overrides import override
from milepost.experiment.config.params_file import Unquoted, read_params
from tests.tasks import Regress


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass(frozen=True)
class Varied(Regress):
    name: str = "a"
    note: str | None = None
    file: Path | None = None
    shapes: list[tuple[int, int]] = field(default_factory=lambda: [(1, 2)])
    table: dict[str, float] = field(default_factory=lambda: {"a": 1.0})
    colour: Colour = Colour.RED
    function: object = len


BASE = mp.Experiment(Varied(), steps=5)
STAGED = mp.Experiment(mp.Progressive([mp.Stage(Varied(), 2, grow=print), mp.Stage(Varied(), 3)]))


def flags(experiment=BASE, **changes):
    return override(experiment, {k.replace("__", "."): Unquoted(v) for k, v in changes.items()})


def from_file(tmp_path, content, experiment=BASE):
    file = tmp_path / "p.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return override(experiment, read_params(file), str(file))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("lr", "1e-3", 0.001),
        ("lr", "1", 1.0),
        ("width", "10_000", 10000),
        ("width", "1e3", 1000),
        ("width", "010", 10),
        ("norm", "True", True),
        ("shuffle", "no", False),
        ("name", "007", "007"),
        ("name", "none", "none"),
        ("name", "[a, b]", "[a, b]"),
        ("note", "null", None),
        ("poison", "1,2", (1, 2)),
        ("poison", "3", (3,)),
        ("shapes", "[[3, 3], [5, 5]]", [(3, 3), (5, 5)]),
        ("table", "{b: 2}", {"b": 2.0}),
        ("colour", "blue", Colour.BLUE),
        ("file", "a.txt", Path("a.txt").absolute()),
    ],
)
def test_a_word_takes_its_fields_type(name, text, value):
    found = getattr(flags(**{f"task__{name}": text}).task, name)
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("task.widht", "1", "no parameter task.widht. Did you mean task.width?"),
        ("lr", "1", "Did you mean task.lr?"),
        ("task.width", "true", "task.width: 'true' should be a valid integer"),
        ("task.width", "1.5", "should be a valid integer"),
        ("task.lr", "0,001", "should be a valid number"),
        ("precision", "half", "'float32', 'bfloat16' or 'float16'"),
        ("keep.last", "0", "keep.last: last must be a whole number of at least 1"),
        ("save", "10", "such as save.steps"),
        ("init_from.ignore", "a", "needs init_from.path too"),
        ("steps.more", "1", "no parameter steps.more"),
    ],
)
def test_a_wrong_override_names_the_key_and_the_cause(key, text, message):
    with pytest.raises(mp.UsageError, match=re.escape(message)):
        override(BASE, {key: Unquoted(text)})


def test_groups_are_made_switched_and_reached_into():
    changed = flags(save__seconds="60", early_stop__window="7", init_from="old", task__table__a="3")
    assert changed.save == mp.Every(seconds=60)
    assert changed.early_stop == mp.EarlyStop(window=7)
    assert changed.init_from == mp.WarmStart("old")
    assert changed.task.table == {"a": 3.0}
    assert flags(changed, early_stop="none").early_stop is None


def test_the_length_follows_the_stages_unless_it_was_set():
    longer = flags(STAGED, task__stages__1__steps="8", task__stages__1__task__width="3")
    assert (STAGED.steps, longer.steps, longer.stages[1].task.width) == (5, 10, 3)
    assert [stage.steps for stage in flags(STAGED, steps="20").stages] == [2, 18]


@pytest.mark.parametrize("base", [BASE, STAGED])
def test_params_text_is_sorted_and_can_be_fed_back(tmp_path, base):
    prefix = "task" if base is BASE else "task.stages.0.task"
    changes = {
        f"{prefix}.name": 'é: "#1"\n\u2028😀',
        f"{prefix}.note": "null",
        f"{prefix}.lr": 1e-5,
    }
    changed = override(
        base, changes | {"save.seconds": 5, "early_stop.window": 3, "init_from": "a"}
    )
    text = params.to_text(params.flatten(changed))
    keys = [line.split(" : ")[0] for line in text.splitlines()]
    assert keys == sorted(keys)
    assert from_file(tmp_path, text, base) == changed


@pytest.mark.parametrize(
    "content",
    [
        b"task:\n  lr: 1e-3\n  norm: true\nsteps: 10_000\n",
        b"\xef\xbb\xbf# Tuned\r\ntask.lr : 0.001  # Small\r\ntask.norm: True\t\r\nsteps: 10000\r\n",
        b'task: {lr: "0.001", norm: "true"}\nsteps: "10000"\n',
        b"task:\r\n  lr:\t0.001\t# Small\r\n\t\r\n  norm: true\n  \t\nsteps: 10000",
        "---\ntask: {lr: .001, norm: yes}\nsteps: 1e4\nkeep:\n".encode("utf-16"),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, content):
    assert from_file(tmp_path, content) == mp.Experiment(Varied(lr=0.001, norm=True), steps=10000)


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("steps: 1\nsteps: 2\n", "line 2: steps is given twice"),
        ("task.lr: 1\ntask:\n  lr: 2\n", "task.lr is given twice"),
        ("task:\n  lr: fast\n", "task.lr: 'fast' should be a valid number"),
        ("accumulate: 0\n", "accumulate must be a whole number of at least 1"),
        ("stesp: 1\n", "Did you mean steps?"),
        ("", "is empty"),
        ("steps = 1\n", "must hold lines like"),
        ("steps: [1\n", "isn't valid YAML"),
        ("# é\ntask:\n\tlr: 1\n", "line 3: this isn't valid YAML at '\\t'"),
        ("```yaml\nsteps: 1\n```\n", "line 1: this isn't valid YAML at '`'"),
        ("steps: 1\n# é\n".encode("cp1252"), "near line 2). Save it as UTF-8"),
        ("steps: 1\n".encode("utf-16-le"), "Save it as UTF-8"),
        ("steps: !!python/object/apply:os.getpid []\n", "isn't supported"),
        ("steps: " + "[" * 500 + "]" * 500, "limit of 20 levels"),
        (BOMB, "limit of 100,000 values"),
        ("#" * (1 << 20) + "\n", "Larger than 1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_named_with_the_cause(tmp_path, content, message):
    with pytest.raises(mp.UsageError, match=rf"p\.yaml.*{re.escape(message)}"):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mp.Experiment(Regress, 1), "not the class"),
        (lambda: mp.Experiment(mp.Task(), 1), "needs a build_model method"),
        (lambda: mp.Experiment(Regress()), "needs steps"),
        (lambda: mp.Experiment(Regress(), 1, save=10), "must be a milepost.Every"),
        (lambda: mp.Experiment(Regress(), 1, export=mp.Exporting(best=True)), "needs keep.metric"),
        (lambda: mp.MultiTask({"a": Regress()}, {"b": 1}), "weights for a"),
        (lambda: mp.WarmStart("a", ignore=("(",)), "regular expression"),
    ],
)
def test_an_unusable_experiment_is_refused_when_it_is_made(build, message):
    with pytest.raises(mp.UsageError, match=message):
        build()


@pytest.mark.parametrize(
    ("url", "written"),
    [
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("s3://bucket/a?token=1&region=x&secret_key=2", "s3://bucket/a?region=x"),
        ("https://example.com/a@b?id=3", "https://example.com/a@b?id=3"),
    ],
)
def test_a_urls_credentials_are_used_but_never_written(url, written):
    changed = override(BASE, {"init_from": url})
    assert changed.init_from.path == url
    assert f'init_from.path : "{written}"\n' in params.to_text(params.flatten(changed))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &x\n  - *x\n", "line 2: *x refers to nothing before it."),
        ("&k a: 1\n*k : 2\n", "line 2: a is given twice."),
        ("a: &x " + "[" * 20 + "]" * 20 + "\nb: [*x]\n", "line 2: it nests deeper"),
        ("a: 1\n[b]: 2\n", "line 2: a key must be a name."),
        ("a: 1\n---\nb: 2\n", "it holds several YAML documents"),
    ],
)
def test_wrong_yaml_is_refused_where_it_goes_wrong(tmp_path, text, message):
    with pytest.raises(mp.UsageError, match=re.escape(message)):
        from_file(tmp_path, text)


def test_anchors_can_be_merged_and_reused_and_str_tags_quote(tmp_path):
    file = tmp_path / "p.yaml"
    file.write_text("a: &x {b: 1}\nc: {<<: *x}\nd: &x !!str 2\ne: *x\n")
    found = read_params(file)
    assert found == {"a": {"b": "1"}, "c": {"b": "1"}, "d": "2", "e": "2"}
    assert (type(found["c"]["b"]), type(found["e"])) == (Unquoted, str)


def test_a_list_of_anchors_is_merged_with_the_first_winning(tmp_path):
    file = tmp_path / "p.yaml"
    file.write_text("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2, w: 2}\nc: {w: 3, <<: [*a, *b]}\n")
    assert read_params(file)["c"] == {"x": "1", "y": "1", "z": "2", "w": "3"}
    file.write_text("c:\n  <<: [1]\n")
    with pytest.raises(mp.UsageError, match="line 2: << takes a mapping"):
        read_params(file)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsteps_: 3\n", "line 2: the key 'steps_' has an invisible character"),
        ("task:\n__lr: 1\n", "line 2: the key '__lr' has an invisible character"),
        ("task:\n  table:\n    a_: 1\n", "line 3: the key 'a_' has an invisible character"),
        ("seed: 1\nsteps:_3\n", "Line 2 has '_': type an ordinary space there"),
        ("# é\r\nsteps:_3\r\nseed: 1\r\n", "Line 2 has '_': type an ordinary space there"),
        ("task:\n  lr:_1\n", "a key needs an ordinary space after its colon"),
        ("steps:_3\n", "with an ordinary space after the colon"),
    ],
)
@pytest.mark.parametrize("space", ["\xa0", "\u200b"])
def test_an_odd_space_beside_a_key_is_named(tmp_path, text, message, space):
    with pytest.raises(mp.UsageError, match=re.escape(message.replace("_", repr(space)[1:-1]))):
        from_file(tmp_path, text.replace("_", space))


def test_an_odd_space_inside_a_value_stays(tmp_path):
    text = "task:\n  name: Note:\xa0a\n  note: |\n    a\xa0: b\n"
    task = from_file(tmp_path, text).task
    assert (task.name, task.note) == ("Note:\xa0a", "a\xa0: b\n")
