"""A simulated GPU for torch's CPU build, on which the device code runs in every CI.

`python -m tests.simulated_gpu KIND COMMAND…` runs a command, and all the Python that it starts,
with two such devices. As `cuda` they stand behind `torch.cuda`. As `sim` they are another
accelerator, which has no float64 and no NCCL.

Kernels are the CPU's, and run at once. What is simulated is order: `timeline` tracks what each
stream has waited for, and raises at any access that a GPU might have run too early. It says nothing
of a driver, of NCCL's own behaviour or of speed, and has no CUDA graphs, cuDNN or sparse tensors.
"""

import os

KIND_VARIABLE = "MILEPOST_SIMULATED_GPU"
KIND = os.environ.get(KIND_VARIABLE)
"""`"cuda"` or `"sim"` in a process that has the simulator, and otherwise None."""
