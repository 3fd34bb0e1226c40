import runpy
import shutil

import pytest

import milepost as mp
from tests.support import ROOT, command


@pytest.mark.filterwarnings("ignore")
def test_the_example_resumes_bit_for_bit_and_writes_with_its_best_model(tmp_path, capsys):
    main = runpy.run_path(ROOT / "examples/lightning_trainer.py")["main"]
    (tmp_path / "text").write_text("To be, or not to be, that is the question. " * 40)
    first, second = tmp_path / "first", tmp_path / "second"
    main(tmp_path / "text", str(first), "5")
    written = capsys.readouterr().out[-60:]
    shutil.copytree(first, second, symlinks=True)
    shutil.rmtree(mp.checkpoints(second)[-1].location.path)
    for path in second.glob("*.ckpt"):
        path.unlink()
    main(tmp_path / "text", str(second), "5")
    assert capsys.readouterr().out[-60:] == written
    assert command("diff", first / "last.ckpt", second / "last.ckpt") == 0
