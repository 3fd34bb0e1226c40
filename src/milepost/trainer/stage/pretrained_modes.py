"""Puts the pretrained parts of a model that are being fine-tuned into training mode.

`from_pretrained` leaves a model in evaluation mode without the user asking for it, so it would
train without dropout or gradient checkpointing. Such a part is switched to training mode if an
optimizer trains it. A teacher stays as it is: it is frozen, or in no optimizer, or the user has
called `eval()` on it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.optim import Optimizer

from milepost.errors import require
from milepost.tensors import explicit_eval, modes, wrappers
from milepost.tensors.optimizers import parameters_of


class PretrainedModes:
    """Switches pretrained parts to training mode, and checks that they are really trained.

    It is true while a part is left to check. With `is_compiled` no hook may watch the parts, since
    it would change the compiled code, so each is taken to run in every step.
    """

    def __init__(self, optimizers: Sequence[Optimizer], *, is_compiled: bool) -> None:
        self._optimizers, self._is_compiled = optimizers, is_compiled
        self._unverified: dict[str, nn.Module] = {}

    def enable_training(self, model: nn.Module) -> None:
        """Switches each pretrained part of `model` that an optimizer trains, but for teachers."""
        trained = {p for o in self._optimizers for p in parameters_of(o) if p.requires_grad}
        trained.intersection_update(model.parameters())
        # What holds all the trained parameters is no teacher, whatever was called on it.
        asked = [m for m in explicit_eval.asked_for(model) if not trained <= {*m.parameters()}]
        left = {inner for module in asked for inner in module.modules()}
        switched: set[nn.Module] = set()
        for name, module in wrappers.named_modules(model):
            is_candidate = (
                module not in left and module not in switched and _is_loaded_in_eval_mode(module)
            )
            if is_candidate and not trained.isdisjoint(module.parameters()):
                switched.update(set(module.modules()) - left)
                if not trained <= {*module.parameters()} and _depends_on_mode(module):
                    self._unverified[name] = module
        if switched:
            kept = modes.in_evaluation_mode(model) - switched
            modes.train_except(model, kept | modes.frozen_norms(model))

    def __bool__(self) -> bool:
        return bool(self._unverified)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Wraps a step, and raises UsageError if a switched part runs and gets no gradient."""
        called = set(self._unverified) if self._is_compiled else set()
        with ExitStack() as stack:
            for name, part in self._unverified.items() if not self._is_compiled else ():
                for module in (part, *part.children()):  # Its other methods call its children.
                    hook = partial(lambda name, *_: called.add(name), name)
                    stack.enter_context(module.register_forward_pre_hook(hook))
            yield
        for optimizer in self._optimizers if called else ():
            held = set(parameters_of(optimizer))
            stepped = {p for p in held if p.grad is not None or optimizer.state.get(p)}
            for name in sorted(called & self._unverified.keys()) if stepped else ():
                if not held.isdisjoint(self._unverified[name].parameters()):
                    part = self._unverified.pop(name)
                    require(
                        not part.training or not stepped.isdisjoint(part.parameters()),
                        f"{name} is pretrained and in an optimizer, so it was put into training "
                        "mode, but it got no gradient. In build_model, call eval() on it if it is "
                        "a teacher, whose dropout must be off, and train() if it isn't.",
                    )


def _is_loaded_in_eval_mode(module: nn.Module) -> bool:
    """Whether it is a model that `from_pretrained` loads, and is in evaluation mode."""
    if hasattr(type(module), "get_base_model"):  # peft's wrapper is new, and so in training mode.
        return not module.get_base_model().training  # type: ignore[operator]
    return hasattr(type(module), "from_pretrained") and not module.training


def _depends_on_mode(part: nn.Module) -> bool:
    """Whether it has dropout or running statistics. Attention often keeps its rate as a number."""

    def does(module: nn.Module) -> bool:
        rates = [value for name, value in vars(module).items() if name == "p" or "drop" in name]
        is_random = any(isinstance(rate, float) and rate > 0 for rate in rates)
        return is_random or getattr(module, "track_running_stats", False)

    return any(map(does, part.modules()))
