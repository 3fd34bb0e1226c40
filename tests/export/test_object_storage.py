import io

import safetensors.torch
import torch
from torch.testing import assert_close

import milepost as mp
from milepost.storage import locate
from tests.export.models import experiment, trained
from tests.s3.conftest import bucket_url, s3_client, s3_endpoint  # noqa: F401


def test_a_run_on_s3_is_exported_there(bucket_url):  # noqa: F811
    short = mp.Experiment(experiment.task, steps=1)
    model, x = trained(short, bucket_url), torch.randn(5, 3)
    program, weights = mp.RunnerManager(short, bucket_url).export(formats="portable,weights")
    assert program == f"{bucket_url}/inference_graphs/inference.pt2"
    assert_close(torch.export.load(io.BytesIO(locate(program).read())).module()(x), model(x))
    assert_close(safetensors.torch.load(locate(weights).read()), model.state_dict())
