"""What the fork server imports once, so that no rank or forked process has to."""

import gc

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.tensor  # noqa: F401

import milepost
import tests.support
import tests.tasks  # noqa: F401

for name in milepost.__all__:
    getattr(milepost, name)

gc.freeze()  # Or each child's first full collection walks all of torch, and so copies its pages.
