"""Takes each of Milepost's waits for a GPU away in turn, and requires a test to notice."""

import ast

import pytest

from tests.simulated_gpu import KIND
from tests.simulated_gpu.timeline import REMOVED_WAIT_VARIABLE
from tests.support import ROOT, exit_code, fork

SOURCE = ROOT / "src/milepost"
WITNESSES = [
    "tests/cuda/test_cuda_store.py::test_a_pinned_tensor_that_is_still_being_filled_is_waited_for",
    "tests/cuda/test_cuda_store.py::test_an_attached_file_waits_for_such_a_tensor_too",
    "tests/cuda/test_cuda_sharing.py::"
    "test_frozen_weights_are_shared_until_one_is_written_through_data[none]",
    "tests/cuda/test_cuda_store.py::"
    "test_a_save_falls_between_queued_steps_and_the_host_waits_for_neither[full-none]",
    "tests/cuda/test_cuda_store.py::"
    "test_a_save_that_fails_early_leaves_no_copy_on_its_way_into_the_ring[full]",
    "tests/cuda/test_cuda_reading.py::test_a_restore_in_place_waits_for_what_any_stream_has_queued",
    "tests/cuda/test_cuda_trainer.py::test_large_batches_arrive_whole_on_another_stream",
]
"""A new wait needs a test here that fails without it."""

NAMES = {"synchronize", "wait_stream", "wait_event", "finish_transfers", "follow_training"}

WAITS = [
    f"{file.relative_to(SOURCE)}:{node.lineno}"
    for file in sorted(SOURCE.rglob("*.py") if KIND == "cuda" else ())
    for node in ast.walk(ast.parse(file.read_text()))
    if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in NAMES
]


def outcome_without(wait, folder):
    options = ["--exitfirst", "-p", "no:cacheprovider", f"--basetemp={folder}"]
    witnesses = [f"{ROOT}/{witness}" for witness in WITNESSES]
    return exit_code(fork(pytest.main, [*options, *witnesses], **{REMOVED_WAIT_VARIABLE: wait}))


def test_with_every_wait_they_pass(tmp_path):
    assert outcome_without("no line", tmp_path) == pytest.ExitCode.OK


@pytest.mark.parametrize("wait", WAITS)
def test_without_this_wait_a_test_fails(tmp_path, wait):
    assert outcome_without(wait, tmp_path) == pytest.ExitCode.TESTS_FAILED
