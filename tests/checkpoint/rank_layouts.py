"""One small model, trained in each of the ways that four ranks can hold it."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, ROWS = 6, 4
HIDDEN = (3, 10, 5, 8)
"""Split twice, 3 rows leave a rank none, and only 8 split evenly."""

LAYOUTS = {
    "ddp": {"replicas": 4},
    "fsdp over tp": {"shards": 2, "tp": 2},
    "hsdp": {"replicas": 2, "shards": 2},
    "tp on sub-meshes": {"idle": 2, "tp": 2},
    "pipeline": {"stages": 4},
    "pipeline over fsdp": {"stages": 2, "shards": 2},
    "pipeline over tp": {"stages": 2, "tp": 2},
    "pipeline over ddp": {"stages": 2, "replicas": 2},
}


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """A stage has only some of the layers, under the names that they have in the whole."""

    def __init__(self, seed, stage=0, stages=1):
        super().__init__()
        torch.manual_seed(seed)
        blocks = [(str(number), Block(hidden)) for number, hidden in enumerate(HIDDEN)]
        head, count = nn.Linear(WIDTH, WIDTH), len(HIDDEN) // stages
        self.blocks = nn.ModuleDict(blocks[stage * count :][:count])
        self.head = head if stage == stages - 1 else None

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return self.head(x) if self.head else x


def optimizer_for(model):
    """Only the last stage has the head's group, and there it comes first."""
    head = list(model.head.parameters()) if model.head else []
    groups = [{"params": head, "lr": 0.003}] if head else []
    groups += [
        {"params": [p for p in model.blocks.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0.0))
    ]
    return torch.optim.AdamW(groups, lr=0.01)


@functools.cache
def mesh_of(layout):
    sizes = LAYOUTS[layout]
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


class Job:
    """Without a layout, it is the whole model in one process."""

    def __init__(self, layout=None, seed=0, make_optimizer=optimizer_for):
        self._sizes = sizes = LAYOUTS.get(layout, {})
        self._mesh = mesh = mesh_of(layout) if layout else None
        self._stage = mesh["stages"].get_local_rank() if "stages" in sizes else 0
        self.model = self._runner = model = Model(seed, self._stage, sizes.get("stages", 1))
        data = tuple(name for name in ("replicas", "shards") if name in sizes)
        self._slice = sum(2**n * mesh[name].get_local_rank() for n, name in enumerate(data))
        for block in model.blocks.values():
            if "tp" in sizes:
                plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], plan)
            if "shards" in sizes:
                fully_shard(block, mesh=mesh[data])
        if "shards" in sizes:
            fully_shard(model, mesh=mesh[data])
        elif "replicas" in sizes:
            self._runner = nn.parallel.DistributedDataParallel(
                model,
                process_group=mesh["replicas"].get_group(),
                broadcast_buffers=False,
                find_unused_parameters="stages" not in sizes,  # Keeps the order of its sums.
            )
        self.optimizer = make_optimizer(model)
        self.state = {"model": self._runner, "optimizer": self.optimizer}

    def train(self, step):
        generator = torch.Generator().manual_seed(100 * step + self._slice)
        inputs, targets = torch.randn(2, 2 * ROWS, WIDTH, generator=generator)
        if "stages" not in self._sizes:
            nn.functional.mse_loss(self._runner(inputs), targets).backward()
        elif self._stage == 0:
            self._schedule.step(inputs)
        else:
            self._schedule.step(**{"target": targets} if self.model.head else {})
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    @functools.cached_property
    def _schedule(self):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        count, group = self._sizes["stages"], self._mesh["stages"].get_group()
        # Without examples, the stage would try a forward pass, which moves BatchNorm's statistics.
        inputs = torch.zeros(ROWS, WIDTH, requires_grad=self._stage > 0)
        outputs = torch.zeros(ROWS, WIDTH, requires_grad=True)
        stage = PipelineStage(
            *(self._runner, self._stage, count, torch.device("cpu")),
            input_args=inputs,
            output_args=outputs,
            group=group,
        )
        return ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)

    def trained(self):
        """By name, each of this rank's parameters whole, with its settings and its state."""
        settings = {p: group for group in self.optimizer.param_groups for p in group["params"]}
        return {
            name: {
                "value": whole(parameter),
                **{key: settings[parameter][key] for key in ("lr", "weight_decay")},
                **{key: whole(t) for key, t in sorted(self.optimizer.state[parameter].items())},
            }
            for name, parameter in self.model.named_parameters()
        }

    def buffers(self):
        return {name: buffer.clone() for name, buffer in self.model.named_buffers()}


class AsForTorchsStore:
    """How programs that use `torch.distributed.checkpoint` hand over a model and its optimizer."""

    def __init__(self, job):
        from torch.distributed.checkpoint import state_dict

        self._helpers, self._objects = state_dict, (job.model, job.optimizer)
        # Flat keys are how it keeps the groups of stages apart.
        self._options = state_dict.StateDictOptions(flatten_optimizer_state_dict=True)

    def state_dict(self):
        model, optimizer = self._helpers.get_state_dict(*self._objects, options=self._options)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state):
        self._helpers.set_state_dict(
            *self._objects,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=self._options,
        )


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def of_all_ranks(own):
    """The union of the ranks' dicts, in which the lowest rank counts."""
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, own)
    union = {}
    for each in everyones:
        union |= {key: item for key, item in each.items() if key not in union}
    return union
