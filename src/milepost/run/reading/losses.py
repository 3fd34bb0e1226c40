"""Finds where two logs begin to differ, which they can show for steps that have no checkpoint.

Only losses are compared, since any other metric may be a time or a speed.
"""

from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import folder_to_log_in, numbers_of, read_metrics
from milepost.storage import Location


def first_other_loss(first: Location, second: Location) -> tuple[int, str, float, float] | None:
    """Returns the step, the name and the two values of the first loss that differs, if any does.

    `first` and `second` are folders of checkpoints.
    """
    ones, others = _losses(first), _losses(second)
    for step, name in sorted(ones.keys() & others.keys()):
        (one, since), (other, other_since) = ones[step, name], others[step, name]
        if since == other_since and repr(one) != repr(other):
            return step, name, one, other
    return None


def _losses(folder: Location) -> dict[tuple[int, str], tuple[float, int]]:
    """Each loss by step and name. A Trainer's is a mean, so it has the step of the row before."""
    has_means = RunDirectory(folder).record_copy.name in folder.names()
    if not has_means:
        folder = folder_to_log_in(RunDirectory(folder, is_plain=True), is_hosted=True)
    losses: dict[tuple[int, str], tuple[float, int]] = {}
    before = 0
    for row in read_metrics(folder):
        numbers = numbers_of(row).items()
        losses |= {(row["step"], name): (x, before) for name, x in numbers if "loss" in name}
        before = row["step"] if has_means else 0
    return losses
