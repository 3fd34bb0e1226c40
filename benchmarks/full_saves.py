"""A state in which everything changes: Milepost, the floor and a small ring, save by save.

They differ by less than the disk drifts between two turns of `saving`, so here they alternate.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from benchmarks import measuring
from benchmarks.contender import Milepost
from benchmarks.floor import Floor
from benchmarks.measuring import Samples
from benchmarks.saving import Turn
from benchmarks.settings import Settings
from benchmarks.workload import Workload

_ROUNDS_PER_REPEAT = 4
"""One save's CPU time varies by a fifth, and the target leaves a tenth."""


def measure(settings: Settings, samples: Samples) -> None:
    """Times saves on an idle machine, with the three taking turns."""
    workload, root = Workload(settings.size, settings.device), settings.folder / "full"
    builders = {
        "floor": Floor,
        "milepost": Milepost,
        "a tenth of the memory": partial(Milepost, memory=workload.nbytes // 10),
    }
    with ExitStack() as stack:
        pool, turns = stack.enter_context(ThreadPoolExecutor(1)), []
        for name, build in builders.items():
            (root / name).mkdir(parents=True)
            contender = stack.enter_context(closing(build(workload, root / name)))
            turns.append(Turn(name, contender, pool, samples))
            turns[-1].save_idle("first full save: ")
        for turn in measuring.alternating(turns, _ROUNDS_PER_REPEAT * settings.size.repeats):
            turn.save_idle("full save: ")
    measuring.remove(root)
