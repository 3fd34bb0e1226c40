"""Stands in for NCCL: gloo moves the same memory, and only tensors on the device are taken."""

import types
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroupGloo, _create_work_from_future
from torch.distributed import constants, distributed_c10d
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulated_gpu import kernels
from tests.simulated_gpu.timeline import timeline

_OPERATORS = (
    "allreduce_ allreduce_coalesced_ reduce_ broadcast_ allgather_ _allgather_base_ "
    "allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ "
    "reduce_scatter_tensor_coalesced_ gather_ scatter_ alltoall_base_ barrier send recv_"
)
_NCCL_TIMEOUT = timedelta(minutes=10)
_library = torch.library.Library("c10d", "IMPL")
_on_host = weakref.WeakKeyDictionary()
"""For each backend, a process group that takes CPU tensors to it."""


class ProcessGroupNCCL(ProcessGroupGloo):
    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


def install():
    distributed_c10d.ProcessGroupNCCL, distributed_c10d._NCCL_AVAILABLE = ProcessGroupNCCL, True
    distributed_c10d.default_pg_nccl_timeout = constants.default_pg_nccl_timeout = _NCCL_TIMEOUT
    dist.destroy_process_group = _destroy
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's statistics need CUDA's timers.
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    with warnings.catch_warnings(action="ignore"):  # torch warns that its kernels are replaced.
        for name in _OPERATORS.split():
            _library.impl(name, _collective(getattr(torch.ops.c10d, name).default), kernels.KEY)


def _destroy(group=None, destroy=dist.destroy_process_group):
    """NCCL ends a communicator only together with its peers, which may be in a collective."""
    if dist.get_backend(group) == "nccl" and group is None:
        store, size = distributed_c10d._get_default_store(), dist.get_world_size()
        if store.add("ranks that are leaving", 1) == size:
            store.set("all are leaving", "")
        store.wait(["all are leaving"], _NCCL_TIMEOUT)
    destroy(group)


def _collective(operator):
    def run(*arguments, **options):
        tensors = list(filter(kernels.is_ours, tree_leaves(arguments)))
        device = tensors[0].device
        timeline.launch(
            kernels.current_stream(device), str(operator), writes=kernels.spans_of(tensors)
        )

        def for_gloo(name, value):
            if name == "process_group":
                return _host_group(dist.ProcessGroup.unbox(value), device).boxed()
            return tree_map(lambda x: kernels.alias_of(x) if kernels.is_ours(x) else x, value)

        names = (argument.name for argument in operator._schema.arguments)
        result = operator(*map(for_gloo, names, arguments), **options)
        has_outputs = isinstance(result, tuple)
        if (work := result[-1] if has_outputs else result) is not None:
            dist.Work.unbox(work).wait()
        done = torch.futures.Future()
        done.set_result(arguments[0])
        work = _create_work_from_future(done).boxed()
        return (arguments[0], work) if has_outputs else work

    return run


def _host_group(group, device):
    backend = group._get_backend(device)
    if backend not in _on_host:
        _on_host[backend] = host = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
        host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return _on_host[backend]
