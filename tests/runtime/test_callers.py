import importlib
import sys

import pytest

from milepost.runtime import callers


@pytest.fixture
def imported(tmp_path, monkeypatch):
    names = []

    def make(folder, file):
        path = tmp_path / folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        monkeypatch.syspath_prepend(tmp_path / folder)
        names.append(name := file.removesuffix(".py").replace("/", "."))
        return importlib.import_module(name).__name__

    yield make
    for name in names:
        for key in (name, name.partition(".")[0]):
            sys.modules.pop(key, None)


def test_a_library_is_one_wherever_it_was_installed(tmp_path, imported):
    record = tmp_path / "target/bought-1.0.dist-info/RECORD"
    record.parent.mkdir(parents=True)
    record.write_text("bought/layers.py,sha256=x,0\nbought_single.py,sha256=x,0\n")
    libraries = [
        imported("target", "bought/layers.py"),
        imported("target", "bought_single.py"),
        imported("home/.local/lib/python3/site-packages", "for_one_user/layers.py"),
        *("builtins", "json", "torch.nn", "milepost.errors"),
    ]
    assert not any(map(callers.is_users_module, libraries))
    own = [imported("target", "bought_by_nobody.py"), imported("work", "bought/own.py"), "__main__"]
    assert all(map(callers.is_users_module, own))
