"""`milepost run -- COMMAND` and `patch` make scripts resumable that have no line changed."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.support import command, spawn

SCRIPT = Path(__file__).with_name("stock_scripts.py")


@pytest.mark.slow
@pytest.mark.parametrize("host", ["transformers", "lightning"])
def test_a_stock_script_that_is_killed_ends_as_an_undisturbed_one(host, tmp_path):
    line = [sys.executable, SCRIPT, host]
    with subprocess.Popen([*line, tmp_path / "stock"]):
        assert spawn("run", "--", *line, tmp_path / "run", 4).wait() == -signal.SIGKILL
    assert spawn("run", "--", *line, tmp_path / "run").wait() == 0
    first, weights = torch.load(tmp_path / "run/end.pt")
    assert first == 3
    assert_close(weights, torch.load(tmp_path / "stock/end.pt")[1], rtol=0, atol=0)


@pytest.mark.slow
def test_patch_reaches_a_host_that_is_imported_already_and_only_once():
    code = (
        "import lightning, milepost.integrations as ours; stock = lightning.Trainer.fit; "
        "ours.patch(); ours.patch(); assert lightning.Trainer.fit.__wrapped__ is stock"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_command_keeps_its_words_its_exit_code_and_its_own_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    code = "import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    words = ["--help", "a b", "--", "$HOME"]
    process = spawn("run", "--", sys.executable, "-c", code, *words, stdout=subprocess.PIPE)
    assert process.communicate()[0].splitlines()[-2:] == ["theirs", f"{words} False"]
    assert process.returncode == 7


def test_no_command_is_a_usage_error(capsys):
    assert command("run", "--") == 2
    assert "Give a command" in capsys.readouterr().err
