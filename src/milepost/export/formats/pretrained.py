"""Writes a model through its own `save_pretrained`, and checks that by its `from_pretrained`.

A "part" is a module that has both methods: the model itself, or one that it holds.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from milepost.errors import first_few, import_extra
from milepost.export.graph import quietly
from milepost.export.verification import VerificationError
from milepost.scrubbing import has_mask, map_leaves, unset_credential, without_secrets
from milepost.tensors import modes, subclasses, wrappers

Builder = Callable[[], nn.Module]
"""Builds the model anew, with the weights that it has before any training."""


def holds_pretrained(model: nn.Module) -> bool:
    """Returns whether the model, or any module in it, can be written in this format."""
    return any(map(_is_part, model.modules()))


def write_pretrained(model: nn.Module, folder: Path, build: Builder) -> list[str]:
    """Writes the model's trained parts, and returns the names of what it leaves out.

    Several trained parts get a folder each. It takes the wrappers out of `model`. Raises
    VerificationError if a trained weight would be lost, or a config would publish a secret.
    """
    model, untrained = _unwrapped(model), functools.cache(lambda: _unwrapped(build()))
    parts = dict(_outermost_parts(model))
    if not parts:
        raise VerificationError(
            f"neither {type(model).__name__} nor a module in it has save_pretrained and "
            "from_pretrained, as the models of Transformers and peft do"
        )
    chosen, left_out = _choose(model, parts, untrained)
    for name, part in chosen.items():
        target = folder / name if len(chosen) > 1 else folder
        target.mkdir(parents=True, exist_ok=True)
        base = untrained().get_submodule(name) if _is_peft(part) else None
        with quietly(), modes.switched(part, set(part.modules())):
            _save_and_check(part, target, base)
    return left_out


def _is_part(module: nn.Module) -> bool:
    # Asks the class, since wrappers pass attributes on to what they hold.
    return all(hasattr(type(module), name) for name in ("save_pretrained", "from_pretrained"))


def _is_peft(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model")


def _unwrapped(module: nn.Module) -> nn.Module:
    """The module without the wrappers that would put their own names into the file's keys."""
    while (inner := wrappers.unwrap(module)._modules.get(wrappers.RECOMPUTED)) is not None:
        module = inner
    module = wrappers.unwrap(module)
    for name, child in list(module._modules.items()):
        if child is not None and not isinstance(child, torch.jit.ScriptModule):
            module._modules[name] = _unwrapped(child)
    return module


def _outermost_parts(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    covered: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in covered and _is_part(module):
            covered.update(module.modules())
            yield name, module


def _choose(
    model: nn.Module, parts: dict[str, nn.Module], untrained: Builder
) -> tuple[dict[str, nn.Module], list[str]]:
    """The parts to write, and what is left out. Trained weights outside all parts are refused."""
    inside = {id(t) for part in parts.values() for t in (*part.parameters(), *part.buffers())}
    saved = model.state_dict(keep_vars=True)
    outside = [k for k, t in saved.items() if isinstance(t, torch.Tensor) and id(t) not in inside]
    outside = [key for key in outside if not any(_is_under(key, name) for name in parts)]
    if len(parts) == 1 and not outside:
        return parts, []
    changed = set(_differing(saved, untrained().state_dict()))
    if lost := [key for key in outside if key in changed and not _is_counter(saved[key])]:
        raise VerificationError(
            f"{first_few(lost)} would be lost, being trained but outside {first_few([*parts])}. "
            f"Give {type(model).__name__} a save_pretrained and a from_pretrained of its own, as "
            "huggingface_hub's PyTorchModelHubMixin does"
        )
    trainable = {n: p for n, p in parts.items() if any(w.requires_grad for w in p.parameters())}
    trained = {n: p for n, p in parts.items() if any(_is_under(key, n) for key in changed)}
    chosen = trained or trainable or parts
    return chosen, [*outside, *(name for name in parts if name not in chosen)]


def _is_counter(tensor: torch.Tensor) -> bool:
    """Only a counter may be lost. Any other changed buffer, like a running mean, is a result."""
    return not (tensor.ndim or tensor.is_floating_point())


def _is_under(key: str, module: str) -> bool:
    return not module or key.startswith(f"{module}.")


def _save_and_check(part: Any, folder: Path, untrained: Any) -> None:
    part.save_pretrained(str(folder))
    _remove_secrets(folder)
    if untrained is not None:
        _check_adapters(part, folder, untrained)
        return
    # Transformers saves only the adapter of a model that was given one by `add_adapter`.
    has_adapter = (folder / "adapter_config.json").exists() and hasattr(part, "active_adapters")
    options = {"adapter_name": part.active_adapters()[0]} if has_adapter else {}
    loaded = type(part).from_pretrained(str(folder), **options).eval()
    if wrong := _differing(part.state_dict(), loaded.state_dict(), both_ways=True):
        raise VerificationError(
            f"from_pretrained doesn't give back {first_few(wrong)}. The model's config must "
            "describe any change to its layers"
        )


def _remove_secrets(folder: Path) -> None:
    """Scrubs the configs, which hold whatever the model was built with, perhaps a token."""
    for card in folder.rglob("README.md"):
        card.write_text(without_secrets(card.read_text("utf-8")), "utf-8")
    for file in folder.rglob("*config.json"):
        config = json.loads(file.read_bytes())
        clean = map_leaves(without_secrets(config), "", unset_credential)
        if unclear := [key for key, value in clean.items() if has_mask(value, key)]:
            raise VerificationError(
                f"{file.name} would publish {first_few(unclear)}, which may be a secret. Keep it "
                "out of the model's config"
            )
        if clean != config:
            file.write_text(json.dumps(clean, indent=2))


def _check_adapters(part: Any, folder: Path, untrained: Any) -> None:
    """Loads the adapters onto the base that `build_model` makes, as their user will."""
    peft, names = import_extra("peft", "dev"), list(part.peft_config)
    is_prompt = untrained.active_peft_config.is_prompt_learning
    loaded = untrained.get_base_model() if is_prompt else untrained.unload()
    for index, name in enumerate(names):
        place = str(folder if name == "default" else folder / name)
        if index:
            loaded.load_adapter(place, name, torch_device="cpu")
        else:
            loaded = type(part).from_pretrained(loaded, place, name, torch_device="cpu")
    adapter_of = functools.partial(peft.get_peft_model_state_dict, save_embedding_layers=False)
    for name in names:
        both = [adapter_of(model, adapter_name=name) for model in (part, loaded)]
        if wrong := _differing(*both, both_ways=True):
            raise VerificationError(f"from_pretrained doesn't give back {first_few(wrong)}")
    if lost := _differing(_base_of(part, names), loaded.state_dict()):
        raise VerificationError(
            f"the adapter alone would lose {first_few(lost)}, which isn't as build_model makes "
            "it. Name each trained layer in modules_to_save, and load the base in build_model"
        )


def _base_of(part: nn.Module, adapters: Collection[str]) -> dict[str, Any]:
    """The base model's state. peft puts an adapter's name into the key of each of its tensors."""
    return {k: v for k, v in part.state_dict().items() if set(k.split(".")).isdisjoint(adapters)}


def _differing(
    expected: Mapping[str, Any], found: Mapping[str, Any], *, both_ways: bool = False
) -> list[str]:
    ours, theirs = _tensors(expected), _tensors(found)
    wrong = [key for key in ours if key not in theirs or not _is_same(ours[key], theirs[key])]
    return wrong + [key for key in theirs if both_ways and key not in ours]


def _tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    flat = {k: v for key in state for k, v in subclasses.flattened(key, state[key]).items()}
    return {key: value for key, value in flat.items() if isinstance(value, torch.Tensor)}


def _is_same(expected: torch.Tensor, found: torch.Tensor) -> bool:
    """Compares in the dtype that was found, since `from_pretrained` gives all weights one dtype."""
    if nn.parameter.is_lazy(expected) or nn.parameter.is_lazy(found):
        return False
    expected, found = expected.detach().to("cpu", found.dtype), found.detach().cpu()
    return expected.shape == found.shape and (
        torch.equal(expected, found)
        or bool(((expected == found) | (expected.isnan() & found.isnan())).all())
    )
