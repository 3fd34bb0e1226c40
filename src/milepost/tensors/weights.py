"""The one way in which weights enter a module: on a resume, in a sidecar, and from other models.

`transfer` does it all for weights in memory, and a restore takes the same steps through
`WeightReceiver`. A key or a shape that differs isn't yet a misfit. Where a module has a loader of
its own, that decides, since it may rename an old key or resize a buffer. It is asked in a trial
load, which is then undone.
"""

from __future__ import annotations

import functools
import inspect
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from milepost.errors import MismatchError, first_few
from milepost.tensors import modes, private, quantized, subclasses, wrappers
from milepost.tensors.backup import Backup
from milepost.tensors.dtensors import identity

Metadata = Mapping[str, Mapping[str, Any]]
"""A state dict's `_metadata`, by the modules' names. A module that isn't in it had version 1."""

UNKNOWN, ABSENT = "there but not here", "here but not there"
"""Why a key is refused, where "there" is the source and "here" is the live model."""

_FIRST_VERSION = {"version": 1}
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_LOADERS = ("_load_from_state_dict", "load_state_dict", "set_extra_state")
_SAVERS = ("state_dict", "_save_to_state_dict")


@dataclass
class Weights:
    """A state dict, with what its keys and values don't say."""

    values: dict[str, Any]
    metadata: Metadata | None = None
    mode: Collection[str] | None = ()
    """Their `modes.mode_of_weights`. A file's weights are taken to be of training mode."""


@dataclass
class TransferReport:
    """What `transfer` didn't load."""

    unused: dict[str, str] = field(default_factory=dict)
    """The source's keys that were left, each with the reason."""
    fresh: list[str] = field(default_factory=list)
    """The model's keys that keep their values."""


class ModelVariant(nn.Module):
    """A model as it is saved, but with other tensors in the place of some of its parameters.

    Averaged weights are saved and restored in this way. `stand_ins` maps each such parameter to the
    tensor that replaces it.
    """

    def __init__(self, model: nn.Module, stand_ins: dict[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self._held = [wrappers.unwrap(model)]  # In a list, so that it doesn't become a submodule.
        self.stand_ins = stand_ins

    @property
    def model(self) -> nn.Module:
        """The unwrapped model that this is a variant of."""
        return self._held[0]

    def replaced(self, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Returns the stand-ins, by their keys in `state`, which is the model's state dict."""
        by_identity = {identity(parameter): other for parameter, other in self.stand_ins.items()}
        ties = {key: tie_of(value) for key, value in state.items()}
        return {key: by_identity[tie] for key, tie in ties.items() if tie in by_identity}

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        """Returns the model's state dict with the stand-ins in it. Any arguments are ignored."""
        state = self.model.state_dict()
        state.update(self.replaced(state))
        return state


def metadata_of(module: nn.Module, state: Mapping[str, Any]) -> Metadata:
    """Returns a state dict's metadata by plain names, without the many modules of version 1."""
    entries = private.metadata_in(state) or {}
    unusual = {name: entry for name, entry in entries.items() if entry != _FIRST_VERSION}
    return dict(zip(wrappers.plain_keys(module, unusual), unusual.values(), strict=True))


def weights_of(model: nn.Module) -> Weights:
    """Returns a model's weights under plain keys. They share the model's memory."""
    module = wrappers.unwrap(model)
    state = module.state_dict()
    values = dict(zip(wrappers.plain_keys(module, state), state.values(), strict=True))
    return Weights(values, metadata_of(module, state), modes.mode_of_weights(module))


def transfer(weights: Weights, model: nn.Module, *, strict_for: object = None) -> TransferReport:
    """Loads the weights that fit the model, casting other dtypes, and reports the rest.

    With `strict_for`, which names the source for the message, any misfit raises MismatchError. One
    that keys, shapes or a trial load show is raised before anything changes. A loader of the
    model's own that fails raises MismatchError either way.
    """
    receiver = WeightReceiver(model)
    values = receiver.flattened(weights.values)
    mismatches = receiver.mismatches({key: shape_of(value) for key, value in values.items()})
    refused = receiver.refused_keys(mismatches, values, weights.metadata)
    refused |= receiver.tie_conflicts({key: values[key] for key in values if key not in refused})
    if refused and strict_for:
        if all(refused.get(key) == UNKNOWN for key in values):
            raise MismatchError(f"Nothing to load: {strict_for} has no weights for this model.")
        misfits = [f"{key} is {reason}" for key, reason in refused.items()]
        raise MismatchError(f"{strict_for} doesn't fit this model: {first_few(misfits)}.")
    fitting = {key: value for key, value in values.items() if key not in refused}
    with modes.switched(receiver.module, modes.modes_for_weights(receiver.module, weights.mode)):
        try:
            refused |= WeightReceiver(model).load(fitting, weights.metadata)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, LookupError) as error:
            raise MismatchError(f"The model's own loader refuses the weights: {error}") from error
    if refused and strict_for:
        raise MismatchError(f"{strict_for} doesn't fit this model: {first_few(list(refused))}.")
    filled = {tie_of(receiver.live[key]) for key in fitting.keys() & receiver.live - refused.keys()}
    return TransferReport(
        {key: reason for key, reason in refused.items() if key in values},
        [k for k, live in receiver.live.items() if k in refused and tie_of(live) not in filled],
    )


class _IncompatibleKeys(NamedTuple):
    missing: list[str]
    unexpected: list[str]


class WeightReceiver:
    """Checks weights against a live module, and loads them.

    `live` is the module's state dict under plain keys, in which a tensor subclass stands as its
    inner tensors. A caller finds the `mismatches`, has `refused_keys` settle them, and passes the
    rest to `load`.
    """

    def __init__(self, model: nn.Module) -> None:
        self.module = module = wrappers.unwrap(model)
        state = module.state_dict()
        if any(map(subclasses.is_wrapper, state.values())):
            state = module.state_dict(keep_vars=True)  # A detached one needn't share its memory.
        self._metadata = private.metadata_in(state)
        self.metadata = metadata_of(module, state)
        self._keys = dict(zip(wrappers.plain_keys(module, state), state, strict=True))
        whole = {key: state[live_key] for key, live_key in self._keys.items()}
        self.wrapped = {key: value for key, value in whole.items() if subclasses.is_wrapper(value)}
        self.live = self.flattened(whole)
        self._quantized = quantized.layers(module)

    def flattened(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values with each of the module's tensor subclasses as its inner tensors.

        Those may be given within a subclass, or in a dict, as a checkpoint that was loaded has
        them.
        """
        flat = dict(values)
        for key in self.wrapped.keys() & values.keys():
            flat |= _inner_values(key, flat.pop(key))
        return flat

    def is_loaded_as_given(self, key: str) -> bool:
        """Whether the saved tensor replaces the live one, whatever its shape and dtype."""
        return bool(self._quantized) and quantized.replaces(self._quantized, key)

    @functools.cached_property
    def is_customised(self) -> bool:
        """Whether writing into the state dict's tensors may not be all that loading does."""
        modules = list(self.module.modules())
        kinds = {type(module) for module in modules}
        hooks = (*_LOAD_HOOKS, "_state_dict_hooks")
        return any(getattr(module, name) for module in modules for name in hooks) or any(
            _overridden(kind, (*_LOADERS, *_SAVERS)) for kind in kinds
        )

    def with_foreign_loaders(self) -> list[str]:
        """Names the modules whose loaders or hooks aren't torch's, and so may refuse anything."""
        return [
            name
            for name, module in self._modules
            for loaders in [_overridden(type(module), _LOADERS) + _hooks_of(module)]
            if any(not (getattr(f, "__module__", "") or "").startswith("torch.") for f in loaders)
        ]

    def mismatches(self, shapes: Mapping[str, tuple[int, ...] | None]) -> dict[str, str]:
        """Returns the keys that are on one side only or differ in shape, each with the difference.

        `shapes` has the source's keys, with None for a value that isn't a tensor.
        """
        mismatches = {}
        absent = [key for key in self.live if key not in shapes]
        filled = {tie_of(self.live[key]) for key in shapes if absent and key in self.live}
        for key, live in self.live.items():
            if key not in shapes:
                if tie_of(live) not in filled:  # A file holds a tied weight under one name.
                    mismatches[key] = ABSENT
            elif not key.endswith("_extra_state") and not self.is_loaded_as_given(key):
                there, here = shapes[key], shape_of(live)
                if there is not None and here is not None and there != here:
                    mismatches[key] = f"{list(there)} there and {list(here)} here"
        return mismatches | {key: UNKNOWN for key in shapes if key not in self.live}

    def tie_conflicts(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Returns the keys that would give a tied weight other values than an earlier key does."""
        first: dict[Any, str] = {}
        return {
            key: f"separate from {other} there and tied to it here"
            for key in values
            if shape_of(self.live.get(key))
            and (other := first.setdefault(tie_of(self.live[key]), key)) != key
            and not _is_equal(values[other], values[key])
        }

    def keys_within(self, names: set[str], keys: Iterable[str]) -> set[str]:
        """Returns those of `keys` that lie in one of the modules with these `names`."""
        return {key for key in keys if names.intersection(_parents(key))} if names else set()

    def refused_keys(
        self, mismatches: Mapping[str, str], values: Mapping[str, Any], metadata: Metadata | None
    ) -> dict[str, str]:
        """Returns the keys that can't be loaded, each with the reason.

        Each of the `mismatches` is refused unless a module's own loader takes it in a trial load,
        which is undone. `values` needs only the keys that are within the `deciding_modules`.
        """
        deciders = self.deciding_modules(mismatches)
        undecided = self.keys_within(deciders, mismatches)
        refused = {key: reason for key, reason in mismatches.items() if key not in undecided}
        while True:
            refused |= self._dependent_keys(refused, mismatches)
            if not undecided - refused.keys():
                return refused
            asked = self.keys_within(deciders, values) - refused.keys()
            offer = {key: value for key, value in values.items() if key in asked}
            outcome, shapes = self.trial_load(offer, metadata, deciders)
            if isinstance(outcome, _IncompatibleKeys):
                break
            # The loader raised. Try again without the values whose shapes it didn't adopt.
            pending = undecided - refused.keys()
            unresized = {k for k in pending & asked & {*shapes} if shapes[k] != shape_of(offer[k])}
            refused |= {key: mismatches[key] for key in unresized or pending}
        whole = tuple(f"{key}." for key in self.wrapped if key in asked)
        for key in undecided:
            is_inner = key in self.live and key not in self._keys and not key.startswith(whole)
            if key in outcome.missing or key in outcome.unexpected or is_inner:
                refused[key] = mismatches[key]
        refused |= {key: UNKNOWN for key in outcome.unexpected if key not in self.live}
        return refused | self._dependent_keys(refused, mismatches)

    def trial_load(
        self, values: Mapping[str, Any], metadata: Metadata | None, within: Collection[str]
    ) -> tuple[_IncompatibleKeys | Exception, dict[str, Any]]:
        """Loads values that lie `within` the named modules, and undoes that.

        Returns the keys that the loader reported or the error that it raised, and the shapes that
        the module's tensors had in between.
        """
        # A loader may write to what it is given.
        copies = {
            key: value if shape_of(value) is None else value.clone()
            for key, value in values.items()
            if not quantized.is_scale(self._quantized, key)
        }
        with Backup() as backup:
            for name, module in self._modules:
                if name in within:
                    backup.module(module)
            try:
                outcome: _IncompatibleKeys | Exception = self._call_loader(copies, metadata)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                outcome = error
            live = WeightReceiver(self.module).live
            return outcome, {key: shape_of(value) for key, value in live.items()}

    @torch.no_grad()
    def load(self, values: Mapping[str, Any], metadata: Metadata | None) -> dict[str, str]:
        """Loads values that aren't among the `refused_keys`, and returns any that weren't taken."""
        scales = set(quantized.load(self._quantized, values))
        values = {key: value for key, value in values.items() if key not in scales}
        outcome = self._call_loader(values, metadata)
        # A state dict may have keys that its own loader doesn't know. Those are written in place.
        own = [key for key in outcome.unexpected if key in values and key in self.live]
        for key in (*own, *(values.keys() & self.live.keys() - self._keys.keys())):
            live = self.live[key]
            if live is not values[key] and shape_of(live) == shape_of(values[key]) is not None:
                live.copy_(values[key])
        now = WeightReceiver(self.module).live if own else {}
        lost = [key for key in own if not _is_equal(now.get(key), values[key])]
        lost += [key for key in outcome.unexpected if key not in self.live]
        lost += [key for key in outcome.missing if key in values]
        return dict.fromkeys(lost, "not taken by the module's load_state_dict")

    def _call_loader(
        self, values: Mapping[str, Any], metadata: Metadata | None
    ) -> _IncompatibleKeys:
        state: Any = OrderedDict(
            (self._live_key(key), value)
            for key, value in values.items()
            if key in self._keys or key not in self.live
        )
        if metadata is not None and self._metadata is not None:
            plain = wrappers.plain_keys(self.module, self._metadata)
            names = zip(self._metadata, plain, strict=True)
            state._metadata = {at: dict(metadata.get(name, _FIRST_VERSION)) for at, name in names}
        # Seen through a hook, since a `load_state_dict` of the user's may return nothing.
        seen: list[Any] = []
        load = self.module.load_state_dict
        parameters = inspect.signature(load).parameters.values()
        is_lenient = any(p.name == "strict" or p.kind is p.VAR_KEYWORD for p in parameters)
        with nn.Module.register_load_state_dict_post_hook(self.module, lambda _, k: seen.append(k)):
            result = load(state, strict=False) if is_lenient else load(state)
        # A loader that hands the work to an inner module doesn't run the hook.
        if keys := seen[-1] if seen else result if hasattr(result, "missing_keys") else None:
            return _IncompatibleKeys(*(wrappers.plain_keys(self.module, named) for named in keys))
        # Its silence is no sign that it has dealt with keys that are on one side only.
        absent = [key for key in self._keys if key not in values]
        return _IncompatibleKeys(absent, [key for key in values if key not in self.live])

    def _dependent_keys(
        self, refused: Mapping[str, str], mismatches: Mapping[str, str]
    ) -> dict[str, str]:
        """The keys to leave out along with a refused weight, since they only describe it."""
        if not refused:
            return {}
        # A quantized weight and its scales go together.
        wholes = {*self.wrapped, *(f"{name}weight" for name in self._quantized)}
        unfit = wholes & {name for key in refused for name in (key, *_parents(key))}
        more = {
            key: "a part of a weight that doesn't fit"
            for key in (self.live if unfit else ())
            if unfit.intersection((key, *_parents(key)))
        }
        # An observer would resize itself to the channels that its layer no longer has.
        resized = {key for key, reason in mismatches.items() if reason not in (ABSENT, UNKNOWN)}
        parameters = wrappers.named_parameters(self.module).keys()
        layers = {key.rpartition(".")[0] for key in resized & refused.keys() & parameters} - {""}
        more |= {key: mismatches[key] for key in resized if layers.intersection(_parents(key))}
        return {key: reason for key, reason in more.items() if key not in refused}

    def deciding_modules(self, mismatches: Iterable[str]) -> set[str]:
        """Names the modules that have a loader of their own, and a say in one of these keys."""
        mismatches = list(mismatches)
        involved = {name for key in mismatches for name in _parents(key)}
        if not involved:
            return set()
        # torch itself takes one element for a scalar, and a subclass may take a plain tensor.
        special = [k for k in mismatches if k in self.wrapped or shape_of(self.live.get(k)) == ()]
        return {key.rpartition(".")[0] for key in special} | {
            name
            for name, module in self._modules
            if name in involved and (_overridden(type(module), _LOADERS[:2]) or _hooks_of(module))
        }

    def _live_key(self, key: str) -> str:
        if key in self._keys:
            return self._keys[key]
        parent = next((name for name in _parents(key) if name in self._prefixes), "")
        return self._prefixes.get(parent, "") + key[len(parent) :].removeprefix(".")

    @functools.cached_property
    def _modules(self) -> list[tuple[str, nn.Module]]:
        return wrappers.named_modules(self.module)

    @functools.cached_property
    def _prefixes(self) -> dict[str, str]:
        """What the keys of each module begin with in the live state dict."""
        names = [name for name, _ in self.module.named_modules(remove_duplicate=False)]
        prefixes = [f"{n}.".lstrip(".").replace(f"{wrappers.RECOMPUTED}.", "") for n in names]
        return dict(zip(wrappers.plain_keys(self.module, names), prefixes, strict=True))


def shape_of(value: Any) -> tuple[int, ...] | None:
    """Returns a tensor's shape, or None for a lazy tensor and for any other value."""
    is_built = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return tuple(value.shape) if is_built else None


def tie_of(value: Any) -> Any:
    """Returns a key for any value of a state dict, which is equal for tied weights."""
    is_plain = shape_of(value) is not None and not subclasses.is_wrapper(value)
    return identity(value) if is_plain and value.layout is torch.strided else id(value)


def _parents(key: str) -> list[str]:
    """The names of the modules that a key may lie in, from the innermost to the root."""
    return [*(key.rsplit(".", depth)[0] for depth in range(1, key.count(".") + 1)), ""]


def _inner_values(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return subclasses.flattened(key, value)
    return {k: v for name in value for k, v in _inner_values(f"{key}.{name}", value[name]).items()}


def _overridden(kind: type, methods: Iterable[str]) -> list[Any]:
    return [getattr(kind, m) for m in methods if getattr(kind, m) is not getattr(nn.Module, m)]


def _hooks_of(module: nn.Module) -> list[Any]:
    hooks = [hook for name in _LOAD_HOOKS for hook in getattr(module, name).values()]
    return [getattr(hook, "hook", hook) for hook in hooks]


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second.to(first.device, first.dtype))
    return type(first) is type(second) and bool(first == second)
