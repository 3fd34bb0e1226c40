import math

import numpy as np
import pytest
import torch

import milepost as mp
from milepost.evaluation.aggregation import Tally, as_output, read_metrics


def tallied(*batches):
    tally = Tally()
    for examples, result in batches:
        tally.add(read_metrics(as_output(result), examples))
    return tally.results()


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, np.float32(5), 2),
        (torch.tensor(1.0), torch.tensor([5.0]), 2),
        ((1.0, 1), (torch.tensor(5.0), torch.tensor(3)), 4),
        ((2.0, 1), (math.nan, 0), 2),
        (mp.Sum(1), mp.Sum(torch.tensor([2, 3])), 6),
        (torch.tensor([True, False, True]), np.array([True]), 0.75),
    ],
)
def test_each_kind_of_metric_is_weighed_over_batches_of_3_and_1(first, second, expected):
    assert tallied((3, {"m": first}), (1, {"m": second})) == {"m": pytest.approx(expected)}


def test_a_dict_is_flattened_by_its_keys_and_a_bare_value_is_the_loss():
    assert tallied((1, {"f1": {"cat": 1, "dog": {"small": 0}}})) == {"f1/cat": 1, "f1/dog/small": 0}
    assert tallied((2, torch.tensor([1.0, 2.0]))) == {"loss": 1.5}


def test_what_is_no_metric_is_named():
    with pytest.raises(mp.UsageError, match="The metric m is 'high'"):
        tallied((1, {"m": "high"}))
