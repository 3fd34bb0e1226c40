"""Every name that the manual shows must keep working. `fixtures/public_api.txt` lists them.

It pins names alone, and no default or position. Add a line when the manual gains a name. Removing
one breaks users' programs, so that needs an upgrade step in the changelog.
"""

import ast
import dataclasses
import importlib
import inspect
import re
import subprocess
import sys

import pytest

import milepost as mp
import milepost.integrations
from milepost.cli.parser import build
from milepost.integrations.common import Options
from tests.support import ROOT
from tests.tasks import Regress

PINNED = set((ROOT / "tests/fixtures/public_api.txt").read_text().splitlines())


@pytest.fixture
def objects(tmp_path):
    """What has members that its class doesn't show, by its name in the pinned list."""
    experiment = mp.Experiment(Regress(), steps=1)
    with (
        mp.Checkpointer(tmp_path / "ckpts") as saver,
        mp.Trainer(experiment, tmp_path / "a") as run,
    ):
        saver.save(0, {"model": run.model})
        saver.wait()
        yield {
            "Checkpoint": mp.checkpoints(tmp_path / "ckpts")[0],
            "Checkpointer": saver,
            "Checkpointer.metrics": saver.metrics,
            "Checkpointer.metrics.written": saver.metrics.written,
            "Loader": mp.Loader([0], 1),
            "RunnerManager": mp.RunnerManager(experiment, tmp_path / "b"),
            "SidecarEvaluator": mp.SidecarEvaluator(run.model, [], tmp_path, evaluate=print),
            "Trainer": run,
            "context": mp.context(),
        }


def arguments(name, value):
    is_error = isinstance(value, type) and issubclass(value, BaseException)
    if callable(value) and not is_error and value.__module__.startswith("milepost"):
        yield from (f"{name}({argument})" for argument in inspect.signature(value).parameters)


def python_names(objects):
    classes = {name: getattr(mp, name) for name in mp.__all__}
    for name, value in classes.items():
        yield name
        yield from arguments(name, value)
    for name, owner in (classes | objects).items():
        for member in dir(owner):
            yield f"{name}.{member}"
            if inspect.isfunction(method := inspect.getattr_static(owner, member, None)):
                yield from arguments(f"{name}.{member}", method)


def integration_names():
    for file in ("lightning/__init__.py", "pytorch_lightning.py", "transformers/__init__.py"):
        # Importing the hosts would take long.
        host, source = (
            re.split("[/.]", file)[0],
            (ROOT / "src/milepost/integrations" / file).read_text(),
        )
        names = ast.literal_eval(source.partition("__all__ = ")[2])
        yield from (f"integrations.{host}.{name}" for name in names)
    yield from (f"integrations.{name}" for name in milepost.integrations.__all__)
    yield from (f"integrations({field.name})" for field in dataclasses.fields(Options))


def recipe_names():
    for recipe in ("charlm", "charlm_grow", "punctuator"):
        module = importlib.import_module(f"milepost.recipes.{recipe}")
        yield from (f"recipes.{recipe}.{name}" for name in vars(module))


def environment_variables():
    for file in (ROOT / "src/milepost").rglob("*.py"):
        yield from re.findall(r'"(MILEPOST_\w+)"', file.read_text())


def command_names():
    for name, parser in build()[1].items():
        yield f"milepost {name}"
        yield from (f"milepost {name} {flag}" for flag in parser.flags)


def shown_in_manual(names):
    """Those of the names whose last word the manual shows as code."""
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    words = {*re.findall(r"\w+", code), *re.findall(r"--[\w.-]+", code)}
    return {name for name in names if re.findall(r"--.+|\w+", name)[-1] in words}


def test_every_pinned_name_exists(objects):
    in_python = {*python_names(objects), *integration_names(), *recipe_names()}
    assert PINNED - {*in_python, *command_names(), *environment_variables()} == set()


def test_only_names_that_the_manual_shows_are_pinned():
    assert PINNED - shown_in_manual(PINNED) == set()


def test_the_names_that_the_manual_lists_are_pinned():
    shown = shown_in_manual([*mp.__all__, *command_names(), *environment_variables()])
    page = (ROOT / "docs/reference/api.md").read_text()
    for owner, row in re.findall(r"^\| \[?`(\w+)`(.*)", page, re.MULTILINE):
        shown |= {owner + member for member in re.findall(r"`(\.\w+)`", row)}
    assert shown - PINNED == set()


def test_type_checkers_see_the_same_names_as_python():
    tree = ast.parse(inspect.getsource(mp))
    imported = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}
    assert imported - {None} == set(mp.__all__)


def test_importing_milepost_imports_no_torch():
    code = "import sys, milepost; milepost.checkpoints('.'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
