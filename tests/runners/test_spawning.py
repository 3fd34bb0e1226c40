import pytest

from milepost.runners import spawning


@pytest.mark.parametrize("change", [None, "threads", "environment", "directory", "a sidecar"])
def test_the_early_process_serves_only_a_trainer_that_would_start_alike(
    tmp_path, monkeypatch, change
):
    with spawning.head_start(1):
        (early,) = spawning._early
        if change == "environment":  # As an experiment's module may set one.
            monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        if change == "directory":
            monkeypatch.chdir(tmp_path)
        spawned = spawning.spawn(1 + (change == "threads"), is_trainer=change != "a sidecar")
    assert (spawned is early, early.process.poll() is None) == (change is None, change is None)
    with spawned.process, open(spawned.messages):
        spawned.process.stdin.close()
        assert (spawned.process.wait(), spawned.process.stderr.read()) == (1, "")
