"""The public surface may grow, but each line of `fixtures/public_api.txt` must stay true.

After adding to it, append the new lines that the second test lists.
"""

import ast
import dataclasses
import inspect
import subprocess
import sys

import milepost as mp
from milepost.cli.parser import build
from milepost.integrations.hosting import Options
from tests.support import ROOT

MEMBERS = {
    "Checkpoint": "step path nbytes new_bytes parts save_id scores record load restore verify "
    "is_resumable",
    "Checkpointer": "directory resume save maybe_save is_due needs_retake warm finish_copy wait "
    "close last_step pin retire",
    "Loader": "state_dict load_state_dict close",
    "RNG": "state_dict load_state_dict",
    "RunnerManager": "start run export",
    "SidecarEvaluator": "start",
    "Task": "build_model build_optimizer build_data loss build_schedule build_metrics evaluate "
    "decode signatures on_step train_step extra_state parallelize mesh_shape init_weights",
    "Trainer": "step stage is_last_stage model optimizer train_data checkpoint_metrics train "
    "evaluate save close",
    "Trial": "name override should_stop report_train report_eval report_done",
}
PINNED = set((ROOT / "tests/fixtures/public_api.txt").read_text().splitlines())


def arguments(name, function):
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters):
        default = factories[parameter.name]() if parameter.name in factories else parameter.default
        if dataclasses.is_dataclass(default):  # Whose own defaults have their own lines.
            changed = [
                f.name for f in dataclasses.fields(default) if getattr(default, f.name) != f.default
            ]
            default = type(default).__name__, *((key, getattr(default, key)) for key in changed)
        where = (
            place
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            else parameter.kind.name.lower()
        )
        value = "" if default is parameter.empty else f"={default!r}"
        yield f"{name}({where}: {parameter.name}{value})"


def surface():
    for name in mp.__all__:
        value = getattr(mp, name)
        yield name
        if isinstance(value, type) and issubclass(value, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in value.__bases__)
        else:
            yield from arguments(name, value)
        for member in MEMBERS.get(name, "").split():
            yield f"{name}.{member}"
            if callable(method := getattr(value, member)):
                yield from arguments(f"{name}.{member}", method)
    for host in ("lightning", "transformers"):
        # Importing the hosts would take long.
        source = (ROOT / f"src/milepost/integrations/{host}/__init__.py").read_text()
        names = ast.literal_eval(source.partition("__all__ = ")[2])
        yield from (f"integrations.{host}.{name}" for name in names)
    yield from (
        f"integrations: {field.name}={field.default!r}" for field in dataclasses.fields(Options)
    )
    for name, parser in build()[1].items():
        places = [action.metavar for action in parser._actions if not action.option_strings]
        yield " ".join(["milepost", name, *places])
        yield from (f"milepost {name} {flag}" for flag in parser.flags)


def test_nothing_public_has_changed_or_gone():
    lines = set(surface())
    # An argument that has gained a default can still be given as before.
    lines |= {f"{line.partition('=')[0]})" for line in lines}
    assert sorted(PINNED - lines) == []


def test_all_that_is_public_is_pinned():
    assert [line for line in surface() if line not in PINNED] == []


def test_importing_milepost_imports_no_torch():
    code = "import sys, milepost; milepost.checkpoints('.'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
