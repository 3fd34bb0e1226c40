"""The first stage of a save: turns a state into trees of plain values and a list of its tensors.

It runs on the training loop's thread, and copies no tensor's data. docs/reference/format.md
describes the trees, and `load/deserialize` reads them.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import MAX_DIMENSIONS, MAX_NESTING, Node
from milepost.checkpoint.format.names import dotted
from milepost.checkpoint.format.notes import Note, Noted
from milepost.checkpoint.format.tensor_file import DTYPES
from milepost.checkpoint.policy import Overlap
from milepost.checkpoint.save.plan import Role, TensorSpec
from milepost.checkpoint.save.plan_cache import CacheEntries, FoundTensors, PlanCache, TreePosition
from milepost.checkpoint.state import objects, optimizer_form, parts, values
from milepost.data.adoption import adopted
from milepost.device import accelerator
from milepost.errors import UsageError
from milepost.scrubbing import escape_surrogates
from milepost.tensors import modes, optimizers, private, subclasses, wrappers
from milepost.tensors.buffers import changed_buffers
from milepost.tensors.dtensors import identity, is_dtensor, local_part, sharding_of
from milepost.tensors.weights import ModelVariant, metadata_of

_DTYPE_NAMES = {getattr(torch, name): name for name in DTYPES if hasattr(torch, name)}
_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
_SMALL_BYTES = 64 << 10


class Capture:
    """One rank's state, encoded for a save. Creating it does the work.

    The trees are copies, while the tensors are the live ones, for a snapshot to copy. A value that
    can't be saved raises UsageError, with its path.

    Args:
        state: The parts, by name.
        overlap: Which tensors' copies may be deferred until the optimizer's next step.
        rank: This process's rank, which goes into the ids of the tensors that are its own.
        world_size: The number of ranks that save together.
        may_defer: Says whether an optimizer's next step is sure to wait for a deferred copy.
        earlier: The last capture's `cached`, which makes this one faster. None caches no tensors.
        diverged: The ids of tensors that should be replicas, but were found to differ between
            ranks. Each rank saves these as its own.
        omitted: By a module's id, the keys that are left out of it, as an adapter's base is.

    Attributes:
        trees: Each part as JSON, in which an id stands for each tensor.
        specs: A description of each distinct tensor. Tied tensors have one.
        sources: The live tensor of each spec.
        deferred: For each spec, whether its copy may be deferred.
        index: The state's modules and optimizers.
        cached: What to give the next capture as `earlier`.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        overlap: Overlap,
        rank: int = 0,
        world_size: int = 1,
        may_defer: Callable[[torch.optim.Optimizer], bool] = lambda _: True,
        earlier: CacheEntries | None = None,
        diverged: frozenset[str] = frozenset(),
        omitted: Mapping[int, Collection[str]] | None = None,
    ) -> None:
        parts.check_state(state)
        self._found = found = FoundTensors()
        self.specs, self.sources, self.deferred = found.specs, found.sources, found.deferred
        self.in_optimizers: list[range] = []
        """The indices of the specs that are an optimizer's state."""
        self.index = parts.StateIndex(state)
        self._cache = PlanCache(earlier, found, self.index)
        self.cached = self._cache.cached
        candidates = dict.fromkeys(self.index.optimizers if overlap != "none" else ())
        self._deferring = list(filter(may_defer, candidates))
        # On a CPU, the fingerprint that an overlapped copy needs takes as long as the copy.
        self._defers_on_cpu = overlap != "auto"
        self._trained: set[int] = set()
        """The addresses of the parameters whose copies may be deferred."""
        if overlap == "all":
            others = [o for o in self.index.optimizers if o not in self._deferring]
            # What changes a frozen parameter isn't the step, even if the optimizer lists it.
            learning = [p for p in _parameters(self._deferring) if p.requires_grad]
            self._trained = set(_addresses(learning)).difference(_addresses(_parameters(others)))
        self._world_size, self._diverged = world_size, diverged
        self._own_suffix = f"@{rank}" if world_size > 1 else ""
        self._omitted = omitted or {}
        self._alive: list[Any] = []
        self._role: Role = "own"
        """Who writes the tensors that are being encoded now."""
        self._is_per_rank = False
        self._defer = False
        self._is_in_place = False
        """Whether a restore finds a live tensor to fill, and so needn't be told the device."""
        self._depth = 0
        self._is_in_object = False
        """Whether a value that can't be saved is left out, as a plain object's function is."""
        # Modules come first, so that a tensor they share is stored under the model's own key.
        first = sorted(
            state, key=lambda name: (name != "model", not isinstance(state[name], nn.Module))
        )
        trees = {name: self._part(name, state[name]) for name in first}
        self.trees = {name: trees[name] for name in state}

    def _part(self, name: str, part: Any) -> Node:
        self._name, self._file_part = name, names.escape(name)
        self._found.keys = {"__metadata__"}
        self._notes: dict[int, Note] = {}
        """The notes of this part's mutable objects, by their ids."""
        return self._encode(part, "")

    def _encode(self, value: Any, path: str) -> Node:
        kind = type(value)
        if kind in _PLAIN_TENSORS and not value.is_sparse:
            return self._tensor(value, path)
        if encoder := values.ENCODERS.get(kind):
            return encoder(value)
        if self._depth >= MAX_NESTING:
            raise self._refuse(path, f"it nests more than {MAX_NESTING} levels deep, or in itself")
        self._depth += 1
        node = self._encode_other(value, path)
        self._depth -= 1
        return node

    def _encode_other(self, value: Any, path: str) -> Node:
        kind = type(value)
        if tag := values.mapping_tag(value):
            node = {tag: self._items(value, path)}
            if (metadata := private.metadata_in(value)) is None:
                return node
            return Noted(
                {"type": "state_dict", "metadata": values.metadata_as_json(metadata)}, node
            )
        if kind is list:
            return self._elements(value, path)
        if tag := values.COLLECTION_TAGS.get(kind):
            if kind in (set, frozenset):
                return {tag: sorted((self._key(item, path) for item in value), key=repr)}
            return {tag: self._elements(value, path)}
        if kind is deque:
            return {"deque": [self._elements(value, path), value.maxlen]}
        if nn.parameter.is_lazy(value):
            return {"lazy": None}
        if isinstance(value, torch.Tensor):
            return self._special_tensor(value, path)
        if isinstance(value, np.ndarray | np.generic):
            if self._is_in_object and value.dtype == object:
                return Noted({"type": "left_out"}, None)
            return self._numpy(value, path)
        if parts.is_stateful(value):
            return self._object(adopted(value), path)
        if everyday := objects.kind_of(value):
            return self._everyday(value, everyday, path)
        # These are restored in place, and so keep their class.
        if isinstance(value, dict) and (self._is_in_object or not path):
            return {"dict": self._items(value, path)}
        has_position = objects.holds_position(value) or isinstance(value, DataLoader)
        if self._is_in_object and not has_position:
            return Noted({"type": "left_out"}, None)
        advice = "Give it state_dict and load_state_dict, or turn it into tensors and plain values"
        if isinstance(value, DataLoader):
            advice = parts.LOADER_ADVICE
        elif objects.holds_position(value):
            advice = "Put the loader that it iterates over into the state, and leave this out"
        elif isinstance(value, type):
            advice = "Store its name, and look the class up yourself"
        what = parts.describe_type(value)
        raise self._refuse(path, f"it is {what}, and checkpoints hold no pickles. {advice}")

    def _everyday(self, value: Any, kind: str, path: str) -> Node:
        """A mutable object that is met again becomes a reference, so shared ones stay shared."""
        if first := self._notes.get(id(value)):
            return Noted({"type": "reference", "to": first.setdefault("id", path)}, None)
        note, outer = objects.note_of(value, kind), self._is_in_object
        if kind in (*objects.RECORDS, *objects.GENERATORS):
            self._notes[id(value)] = note
            self._alive.append(value)
        self._is_in_object |= kind in ("object", "dataclass")
        node = self._encode(objects.plain_data(value, kind), path)
        self._is_in_object = outer
        return Noted(note, node)

    def _special_tensor(self, tensor: torch.Tensor, path: str) -> Node:
        if tensor.is_sparse:
            # It isn't coalesced, since that would change the order in which later steps add up its
            # values.
            inner = private.sparse_parts(tensor)
            note = {"type": "sparse", "shape": [*tensor.shape], "coalesced": tensor.is_coalesced()}
        elif subclasses.is_wrapper(tensor):
            inner = subclasses.inner_tensors(tensor)
            note = {"type": "tensor_subclass", **subclasses.description(tensor)}
        else:
            kind = type(local_part(tensor))
            if kind.__torch_dispatch__ != torch.Tensor.__torch_dispatch__:
                where = ", inside a DTensor" if is_dtensor(tensor) else ""
                raise self._refuse(path, f"a {kind.__name__} keeps its data in its own way{where}")
            return self._tensor(tensor, path)
        # Its inner tensors are copied at once, since any operation on it may write to them.
        outer, self._defer = self._defer, False
        node = {"dict": self._items(inner, path)}
        self._defer = outer
        return Noted(note, node)

    def _elements(self, sequence: Any, path: str) -> list[Node]:
        if set(map(type, sequence)) == {int}:  # A fast path for an optimizer's parameter numbers.
            return list(map(values.ENCODERS[int], sequence))
        prefix = f"{path}." if path else ""
        return [self._encode(item, f"{prefix}{index}") for index, item in enumerate(sequence)]

    def _items(self, mapping: Mapping[Any, Any], path: str) -> Node:
        prefix = f"{path}." if path else ""
        if set(map(type, mapping)) <= {str} and values.is_plain_text("".join(mapping)):
            return {key: self._encode(item, prefix + key) for key, item in mapping.items()}
        return [
            [self._key(key, path), self._encode(item, dotted(path, key))]
            for key, item in mapping.items()
        ]

    def _key(self, key: Any, path: str) -> Node:
        held = () if type(key) in (int, str) else parts.walk(key)
        if any(parts.is_restored_in_place(x) for _, x in held):
            raise self._refuse(path, "a key of it is a tensor or an object, not a plain value")
        return self._encode(key, path)

    def _object(self, value: Any, path: str) -> Node:
        outer = self._role, self._defer, self._is_per_rank, self._is_in_place
        shared = isinstance(value, nn.Module | torch.optim.Optimizer)
        self._is_per_rank = bool(getattr(value, "per_rank", False))
        self._role = "shared" if shared and not self._is_per_rank else "own"
        self._defer = self._is_in_place = False
        if isinstance(value, nn.Module):
            node = self._module(wrappers.unwrap(value), path)
        elif isinstance(value, torch.optim.Optimizer):
            first = len(self.specs)
            node = self._optimizer(value, path)
            self.in_optimizers.append(range(first, len(self.specs)))
        else:
            node = self._encode(self._state_of(value, path), path)
        self._role, self._defer, self._is_per_rank, self._is_in_place = outer
        return node

    def _state_of(self, value: Any, path: str) -> Any:
        try:
            return value.state_dict()
        except AttributeError:
            if not isinstance(value, DataLoader):
                raise
            # Accelerate's loaders have the method even where there is no state behind it.
            raise self._refuse(path, f"it keeps no position. {parts.LOADER_ADVICE}") from None

    def _module(self, module: nn.Module, path: str) -> Node:
        state = module.state_dict()
        omitted = [state.pop(key) for key in self._omitted.get(id(module), ())]
        module = module.model if isinstance(module, ModelVariant) else module
        prefix = f"{path}." if path else ""
        role = self._role
        buffers = _buffers_in(module, state) if self._world_size > 1 else set()

        def encode() -> Node:
            entries = {}
            registered = set[str]()
            if accelerator.in_use():  # A `state_dict` may have other keys too, as a metric's has.
                registered = _plain_names(module.named_parameters, module.named_buffers)
            for key, (live_key, value) in zip(
                wrappers.plain_keys(module, state), state.items(), strict=True
            ):
                self._role = "first" if live_key in buffers and role == "shared" else role
                self._defer = bool(self._trained) and self._is_trained(value)
                self._is_in_place = key in registered
                entries[key] = self._encode(value, prefix + key)
            return entries

        context = list(state), buffers, self._trained, self._diverged
        entries = self._cache.module(self._position(path), list(state.values()), context, encode)
        note: dict[str, Any] = {
            "type": "module",
            "metadata": values.metadata_as_json(metadata_of(module, state)),
        }
        if (mode := modes.mode_of_weights(module)) is not None:
            note["evaluating"] = mode
        if changed := changed_buffers(module):
            note["buffers"] = changed
        if self._is_per_rank:
            note["per_rank"] = True
        if omitted:
            note["omitted"] = len(omitted)
        return Noted(note, {"dict": entries})

    def _is_trained(self, value: Any) -> bool:
        if type(value) is torch.Tensor:
            return value.layout is torch.strided and value.data_ptr() in self._trained
        return is_dtensor(value) and local_part(value).data_ptr() in self._trained

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str) -> Node:
        state = optimizers.local_state_dict(optimizer)
        parameters = optimizers.parameters_of(optimizer)
        if not optimizer_form.is_usual(state, parameters):
            return self._encode(state, path)
        prefix = f"{path}." if path else ""
        labels = self._cache.labels(self._position(path), parameters, _addresses(parameters))
        self._defer, self._is_in_place = optimizer in self._deferring, True
        role = self._role
        self._role = "own" if optimizers.is_zero_sharded(optimizer) else role

        def encode() -> Node:
            slots = []
            for key, value in state["state"].items():
                label = labels[key] if type(key) is int and 0 <= key < len(labels) else None
                slots.append([self._key(key, path), self._encode(value, f"{prefix}{label or key}")])
            return slots

        held = state["state"].values()
        if set(map(type, held)) == {dict} and set(map(type, state["state"])) == {int}:
            tensors = list(itertools.chain.from_iterable(map(dict.values, held)))
            keys = list(state["state"]), list(map(tuple, held))
            context = keys, labels, self._defer, self._diverged
            slots = self._cache.slots(self._position(path), tensors, context, encode)
        else:
            slots = encode()
        self._role, self._defer = role, False  # A schedule writes to the groups at any time.
        self._is_in_place = False
        rest = {key: value for key, value in state.items() if key != "state"}
        return optimizer_form.node_of(
            optimizer, parameters, labels, slots, self._encode(rest, path)
        )

    def _position(self, path: str) -> TreePosition:
        return TreePosition(self._name, path, self._role, self._depth)

    def _numpy(self, value: Any, path: str) -> Node:
        if not values.is_storable(value.dtype) or np.ma.isMaskedArray(value):
            raise self._refuse(path, f"it is a masked array, or its dtype is {value.dtype}")
        if isinstance(value, np.generic):
            return values.encode_numpy_scalar(value)
        tie = ("array", id(value))
        if tie not in self._found.ties:
            self._alive.append(value)
            self._found.ties[tie] = self._add(values.tensor_over(values.packed(value)), path, False)
        return {"array": [self.specs[self._found.ties[tie]].id, value.dtype.str]}

    def _tensor(self, tensor: torch.Tensor, path: str) -> Node:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise self._refuse(path, "it is a compressed or nested tensor. Store its dense pieces")
        is_plain = type(tensor) is torch.Tensor
        tie = self._tie(tensor) if is_plain or not is_dtensor(tensor) else identity(tensor)
        if self._own_suffix:
            # A tensor that differs between ranks can't be stored as an alias of one that they
            # share.
            tie = tie, self._role == "own"
        index = self._found.ties.get(tie)
        if index is None:
            index = self._found.ties[tie] = self._add(tensor, path, self._defer)
        elif not self._defer:
            self.deferred[index] = False
        tensor_id = self.specs[index].id
        node: Node = {"tensor": tensor_id}
        if (not is_plain or private.is_marked_as_parameter(tensor)) and isinstance(
            tensor, nn.Parameter
        ):
            node = {"parameter": [tensor_id, tensor.requires_grad]}
        if self._is_in_place or tensor.is_cpu or is_dtensor(tensor):
            return node
        # Without an index, the note is the same on every rank, and follows the model elsewhere.
        usual = self.index.device or accelerator.current(tensor.device.type)
        device = tensor.device.type if tensor.device == usual else str(tensor.device)
        return Noted({"type": "on_device", "device": device}, node)

    def _tie(self, tensor: torch.Tensor) -> Any:
        """Returns a key that is equal for tied tensors.

        Most tensors are alone at their address, which is cheaper to ask for than their identity.
        """
        address = tensor.data_ptr()
        first = self._found.first_at.setdefault(address, tensor)
        if address and (first is tensor or identity(first) == identity(tensor)):
            return address
        return identity(tensor)

    def _add(self, tensor: torch.Tensor, path: str, defer: bool) -> int:
        """Lists a tensor under an id that is still free, and returns its index among the specs."""
        dtype = _DTYPE_NAMES.get(tensor.dtype)
        if dtype is None or tensor.is_meta or tensor.ndim > MAX_DIMENSIONS:
            what = f"a {tensor.ndim}-d {tensor.dtype} tensor on {tensor.device}"
            raise self._refuse(path, f"it is {what}")
        role, sharding = self._role, None
        if role == "first" and tensor.is_cuda and tensor.nbytes <= _SMALL_BYTES:
            # Such a buffer may begin to differ at any step, as when a BatchNorm is unfrozen. Only
            # a wait for the GPU would show that in time.
            role = "each"
        suffix = self._own_suffix if role == "own" else ""
        if type(tensor) not in _PLAIN_TENSORS and is_dtensor(tensor):
            try:
                role, sharding = "shared", sharding_of(tensor)
            except ValueError as error:
                raise self._refuse(path, str(error)) from None
            belongs_to_mesh = self._is_per_rank and len(sharding.ranks) < self._world_size
            suffix = f"@{sharding.ranks[0]}" if belongs_to_mesh else ""
        key = escape_surrogates(path or self._name)
        while key in self._found.keys:
            key += "~"
        self._found.keys.add(key)
        if self._diverged and f"{self._file_part}{suffix}/{key}" in self._diverged:
            role, suffix = "own", self._own_suffix
        tensor_id = f"{self._file_part}{suffix}/{key}"
        spec = TensorSpec(tensor_id, self._file_part, dtype, tuple(tensor.shape), role, sharding)
        self.specs.append(spec)
        self.sources.append(tensor)
        is_deferrable = tensor.is_cuda or (tensor.is_cpu and self._defers_on_cpu)
        self.deferred.append(defer and is_deferrable)
        return len(self.specs) - 1

    def _refuse(self, path: str, reason: str) -> UsageError:
        where = f"{self._name}.{path}" if path else self._name
        return UsageError(f"{where:.300} can't be saved: {reason}.")


def can_be_stored(value: Any) -> bool:
    """Whether a checkpoint can hold this value, which it can't for one that needs a pickle."""
    try:
        Capture({"part": [value]}, "none")
    except UsageError:
        return False
    return True


def _buffers_in(module: nn.Module, state: Mapping[str, Any]) -> set[str]:
    """The keys of buffers and of extra state, which often differ between ranks."""
    names = _plain_names(module.named_buffers)
    return {k for k in state if k.endswith("_extra_state") or wrappers.plain_name(k) in names}


def _plain_names(*listings: Callable[..., Iterable[tuple[str, Any]]]) -> set[str]:
    """The names that methods such as `named_buffers` list, without what wrappers have added."""
    named = itertools.chain.from_iterable(listing(remove_duplicate=False) for listing in listings)
    return {wrappers.plain_name(name) for name, _ in named}


def _parameters(stepping: list[torch.optim.Optimizer]) -> Iterable[torch.Tensor]:
    return itertools.chain.from_iterable(map(optimizers.parameters_of, stepping))


def _addresses(parameters: Iterable[torch.Tensor]) -> list[int]:
    """The addresses of those parameters that have plain memory."""
    return [
        parameter.data_ptr()
        if type(parameter) is nn.Parameter
        else local_part(parameter).data_ptr()
        for parameter in parameters
        if (
            type(parameter) is nn.Parameter
            or not (nn.parameter.is_lazy(parameter) or subclasses.is_wrapper(parameter))
        )
        and parameter.layout is torch.strided
    ]
