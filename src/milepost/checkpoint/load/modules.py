"""Restores a module's weights, reading them straight into its tensors wherever they fit.

`load_state_dict` is called only if something is left for it to do, or if the module has loaders or
hooks of its own. `tensors.weights.Receiver` knows those, and what each key of the module takes.
"""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from milepost.checkpoint.format.manifest import Node
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.load import translation
from milepost.checkpoint.load.restoration import (
    Restoration,
    can_be_overwritten,
    describe_difference,
)
from milepost.checkpoint.load.tree import Tree
from milepost.errors import MismatchError, first_few
from milepost.tensors import buffers, modes, subclasses, wrappers
from milepost.tensors.backup import Backup
from milepost.tensors.weights import (
    ABSENT,
    UNKNOWN,
    Metadata,
    ModelVariant,
    WeightReceiver,
    shape_of,
)


def metadata_and_mode(tree: Tree, node: Node) -> tuple[Metadata | None, Collection[str] | None]:
    """The modules' versions at a node, and the names of those that were in evaluation mode.

    Each is None where the save didn't note it.
    """
    note = tree.note(node, "module") or tree.note(node, "state_dict")
    if note is None:
        return None, None
    with tree.checked():
        metadata = {wrappers.plain_name(k): dict(v) for k, v in note["metadata"].items()}
        return metadata, set(note["evaluating"]) if "evaluating" in note else None


class ModuleRestore:
    """Matches the weights at `node` with a live module, whose place in the state is `path`.

    A key that is missing, unknown or of another shape is *in doubt*. That is a misfit, unless the
    submodule has a loader of its own, which is then asked whether it takes the key.
    """

    def __init__(self, restoration: Restoration, node: Node, module: nn.Module, path: str) -> None:
        self._restoration, self._tree, self._path = restoration, restoration.tree, path
        self._variant = module if isinstance(module, ModelVariant) else None
        self._receiver = receiver = (
            WeightReceiver(self._variant.model) if self._variant else self._refitted(module, node)
        )
        self._saved, base = self._saved_entries(node), frozenset[str]()
        if count := (self._tree.note(node, "module") or {}).get("omitted"):
            absent = frozenset(wrappers.plain_keys(module, module.state_dict())) - {*self._saved}
            if len(absent) == count:
                inner = (key for key in receiver.live if key.rpartition(".")[0] in absent)
                base = absent.union(inner)
        if self._tree.origin:
            entries, base = translation.translate(self._tree, self._saved, receiver)
            self._saved = translation.as_native_entries(self._tree, entries, receiver)
        if not getattr(module, "per_rank", False):
            elsewhere = restoration.stages.keys_elsewhere(node, self._saved, path)
            for key in elsewhere - receiver.live.keys() - receiver.wrapped.keys():
                self._saved.pop(key, None)
        metadata, self._mode = metadata_and_mode(self._tree, node)
        self._metadata = receiver.metadata if metadata is None else metadata
        self._stored = {key: self._tree.stored(item) for key, item in self._saved.items()}
        shapes = {key: found[1].shape if found else None for key, found in self._stored.items()}
        doubts = {} if self._variant else receiver.mismatches(shapes)
        self._doubts = {k: why for k, why in doubts.items() if k in shapes or k not in base}
        self._asked = receiver.keys_within(
            receiver.deciding_modules(self._doubts), self._doubts | shapes
        )

    def check(self) -> None:
        """Notes each misfit. A module's own loader is asked where keys or shapes differ."""
        self._note_misfits({k: why for k, why in self._doubts.items() if k not in self._asked})
        if self._asked:
            self._restoration.check_later(self._path, self._ask)

    def rehearse(self, most_bytes: int) -> None:
        """As `check`, and also tries the loaders that aren't torch's. The module stays as it is.

        They are tried only if their weights have no more than `most_bytes`.
        """
        self.check()
        for key, found in self._stored.items():
            live: Any = self._receiver.live.get(key)
            is_free = key.endswith("_extra_state") or self._receiver.is_loaded_as_given(key)
            if found and shape_of(live) is not None and not (is_free or key in self._doubts):
                difference = describe_difference(found[1], live)
                self._note_misfits({key: difference} if difference else {})
        names = set(self._receiver.with_foreign_loaders())
        keys = self._receiver.keys_within(names, self._saved)
        tensors = [found[1] for key in keys if (found := self._stored[key])]
        if keys and sum(byte_count(tensor.dtype, tensor.shape) for tensor in tensors) <= most_bytes:
            self._restoration.check_later(self._path, partial(self._try, names))

    def plan(self) -> None:
        """Adds the misfits to the restoration, and all that restoring the module takes."""
        if self._variant:
            return self._plan_variant(self._variant)
        self.check()
        receiver, module = self._receiver, self._receiver.module
        values = {key: self._value(key) for key in self._saved}
        before = modes.in_evaluation_mode(module) if self._mode is not None else set()
        wanted = modes.modes_for_weights(module, self._mode) if self._mode is not None else before
        if wanted != before:
            self._restoration.first(partial(_switch, module, wanted, before))
        is_in_place = all(value is receiver.live.get(key) for key, value in values.items())
        # `load_state_dict` takes time quadratic in a module's children, so it runs only if needed.
        if is_in_place and wanted == before and not receiver.is_customised:
            return None

        def load() -> None:
            lost = receiver.load(values, self._metadata)
            if wanted != before:
                modes.switch(module, before)
            if lost:
                misfits = [f"{self._path}.{key} is {reason}" for key, reason in lost.items()]
                raise self._tree.manifest.mismatch(first_few(misfits))

        if receiver.with_foreign_loaders():
            self._restoration.may_be_refused(by_foreign_code=True)
        return self._restoration.then(self._path, load, lambda backup: backup.module(module))

    def _plan_variant(self, variant: ModelVariant) -> None:
        """Restores only the stand-ins. The other entries are restored with the model itself."""
        for key, tensor in variant.replaced(self._receiver.live).items():
            if found := self._stored.get(key):
                self._restoration.overwrite(tensor, found, f"{self._path}.{key}")
            else:
                self._note_misfits({key: ABSENT})

    def _refitted(self, module: nn.Module, node: Node) -> WeightReceiver:
        """The module as it will be once it has the buffers that the saved one gained or lost."""
        tree, note = self._tree, self._tree.note(node, "module")
        with tree.checked():
            noted = {str(k): v is True for k, v in (note or {}).get("buffers", {}).items()}
        wanted = buffers.to_restore(module, noted) if note else {}
        forms = {}
        for key in wanted:
            if found := tree.stored(tree.required_items(node).get(key)):
                tree.reader.check(found[1])
                forms[key] = found[0], (tuple(found[1].shape), getattr(torch, found[1].dtype))
        with Backup() as backup:  # Nothing may change until every misfit has been looked for.
            if refit := buffers.BufferRefit(module, wanted, forms):
                refit.apply(backup)
                self._restoration.first(refit.apply)
            return WeightReceiver(module)

    def _saved_entries(self, node: Node) -> dict[str, Node]:
        saved = {str(key): item for key, item in (self._tree.items(node) or {}).items()}
        if saved.keys() != self._receiver.live.keys():
            saved = translation.with_live_prefixes(saved, self._receiver)
        for key, wrapper in self._receiver.wrapped.items():
            if self._tree.note(saved.get(key), "tensor_subclass"):
                saved |= inner_nodes(self._restoration, saved.pop(key), wrapper, key, self._path)
        return saved

    def _read_now(self, keys: Collection[str]) -> Any:
        return self._tree.value_now({"dict": {k: n for k, n in self._saved.items() if k in keys}})

    def _ask(self) -> None:
        values = self._read_now(self._asked)
        self._note_misfits(self._receiver.refused_keys(self._doubts, values, self._metadata))

    def _try(self, names: set[str]) -> None:
        values = self._read_now(self._receiver.keys_within(names, self._saved))
        outcome, _ = self._receiver.trial_load(values, self._metadata, names)
        if isinstance(outcome, Exception):
            raise outcome

    def _note_misfits(self, refused: dict[str, str]) -> None:
        live = self._receiver.live
        if refused and live and all(refused.get(key) == UNKNOWN for key in self._saved):
            held, wanted = (", ".join(list(keys)[:3]) for keys in (self._saved, live))
            raise MismatchError(
                f"Nothing to load: {self._tree.source} has no weights for this "
                f"model. Its part {self._path} holds {held or 'nothing'}, and the model wants "
                f"{wanted}."
            )
        for key, reason in refused.items():
            self._restoration.misfit(f"{self._path}.{key} is {reason}")

    def _value(self, key: str) -> Any:
        """What `load_state_dict` gets for a key: the live tensor, if that is filled in place."""
        node, found, live = self._saved[key], self._stored[key], self._receiver.live.get(key)
        if key in self._doubts:
            if key not in self._asked:
                return None
            if found and type(live) is torch.Tensor:  # The loader may keep what it is given.
                return self._tree.tensor_on(node, live.device)
            return self._tree.value(node)
        if not isinstance(live, torch.Tensor) or key.endswith("_extra_state"):
            return self._tree.value(node)
        if nn.parameter.is_lazy(live) and (found or self._tree.split(node)[0] == "lazy"):
            return self._tree.value(node) if found else live
        if self._receiver.is_loaded_as_given(key) or self._tree.note(node, "sparse"):
            return self._tree.value(node)
        if not found:
            self._restoration.misfit(f"{self._path}.{key} has no values there")
        elif can_be_overwritten(live):
            self._restoration.overwrite(live, found, f"{self._path}.{key}")
        else:
            return self._tree.value(node)
        return live


def inner_nodes(
    restoration: Restoration, node: Node, wrapper: torch.Tensor, key: str, path: str
) -> dict[str, Node]:
    """A saved subclass's nodes, under the keys that `subclasses.flattened` gives the live one's."""
    tree = restoration.tree
    note = tree.note(node, "tensor_subclass")
    if note is None or not subclasses.is_wrapper(wrapper):
        return {key: node}
    here = subclasses.description(wrapper)
    there = {name: note.get(name) for name in here}
    if there != here:
        texts = [" ".join(map(str, side.values())) for side in (there, here)]
        restoration.misfit(f"{path}.{key} is {texts[0]} there and {texts[1]} here")
    inner = subclasses.inner_tensors(wrapper)
    return {
        inner_key: inner_node
        for name, item in tree.required_items(node).items()
        for inner_key, inner_node in inner_nodes(
            restoration, item, inner.get(name, torch.empty(0)), f"{key}.{name}", path
        ).items()
    }


def overwrite_subclass(restoration: Restoration, node: Node, live: Any, path: str) -> bool:
    """Plans the restore of a tensor subclass outside a module, into its inner tensors.

    Returns False, and does nothing, unless both `node` and `live` are such a subclass.
    """
    if not (restoration.tree.note(node, "tensor_subclass") and subclasses.is_wrapper(live)):
        return False
    parent, _, name = path.rpartition(".")
    saved = inner_nodes(restoration, node, live, name, parent)
    for key, tensor in subclasses.flattened(name, live).items():
        if found := key in saved and restoration.tree.stored(saved[key]):
            restoration.overwrite(tensor, found, f"{parent}.{key}")
        else:
            restoration.misfit(f"{parent}.{key} is {ABSENT}")
    return True


def _switch(
    module: nn.Module, wanted: set[nn.Module], before: set[nn.Module], backup: Backup
) -> None:
    """Weights go into a module that is in the mode in which they were saved."""
    modes.switch(module, wanted)
    backup.call(partial(modes.switch, module, before))
