"""Makes a checkpoint of a Transformers or a peft model a folder that `from_pretrained` loads.

For most models an index is enough, as the tensor files are safetensors with the model's own keys.
An adapter and a sharded model need their weights in one file, which is then their only copy.
"""

from __future__ import annotations

import copy
import json
import sys
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from milepost.checkpoint.format import names
from milepost.checkpoint.save.attachments import Attachments
from milepost.checkpoint.save.file_images import safetensors_image
from milepost.checkpoint.save.shards import Shards
from milepost.log import Logger
from milepost.scrubbing import without_credentials
from milepost.tensors import raw, wrappers
from milepost.tensors.dtensors import identity, is_dtensor, local_part

logger = Logger(__name__)

_FORMAT = {"format": "pt"}
_adapter_keys: WeakKeyDictionary[Any, tuple[object, dict[str, str]]] = WeakKeyDictionary()
"""For each peft model: what peft was last asked, and the model's key for each in its answer."""


class Pretrained:
    """The model of one save, where it is of one of those libraries."""

    def __init__(self, part: str, model: Any) -> None:
        self.part, self._model = names.escape(part), model
        self._is_adapter = _is_a(model, "peft.peft_model", "PeftModel")
        self.needs_a_file = self._is_adapter or any(map(is_dtensor, model.parameters()))
        """Whether an index isn't enough."""
        self._weights = self._weights_for_a_file() if self.needs_a_file else {}

    @staticmethod
    def within(state: Any) -> Pretrained | None:
        """Finds the part named "model", or else the only part that is such a model."""
        if "transformers.modeling_utils" not in sys.modules or not isinstance(state, Mapping):
            return None
        modules = ((k, v) for k, v in state.items() if isinstance(v, torch.nn.Module))
        found = {
            part: model
            for part, module in modules
            if _is_a(model := wrappers.unwrap(module), "peft.peft_model", "PeftModel")
            or _is_a(model, "transformers.modeling_utils", "PreTrainedModel")
        }
        parts = ["model"] if "model" in state else list(found)
        is_clear = len(parts) == 1 and parts[0] in found and isinstance(parts[0], str)
        return Pretrained(parts[0], found[parts[0]]) if is_clear else None

    def digest_of_file(self, *, ranks_share_a_disk: bool) -> int:
        """A number that is the same on all ranks if they can write that file, and otherwise 0."""
        tensors = self._weights.values()
        can_fill = ranks_share_a_disk and all(map(Shards.can_fill, tensors))
        if not tensors or (any(map(is_dtensor, tensors)) and not can_fill):
            return 0
        return 1 + zlib.crc32(" ".join(self._weights).encode()) // 2

    def add_to(self, attachments: Attachments) -> None:
        """Attaches the weights' file if one is needed, and the configuration."""
        model = self._model
        if self._is_adapter:
            name, config = "adapter_model.safetensors", model.peft_config[model.active_adapter]
            configs = {"adapter_config.json": config}
        else:
            name, configs = "model.safetensors", {"config.json": model.config}
            if generation := getattr(model, "generation_config", None):
                configs["generation_config.json"] = generation
        configs = copy.deepcopy(configs)
        if not self._is_adapter:
            vars(configs["config.json"])["architectures"] = [_class_name(model)]
            configs["config.json"].dtype = model.dtype
        keys = None
        if not self.needs_a_file:
            keys = list(wrappers.named_parameters(model))
        elif image := safetensors_image(attachments.shards.with_stand_ins(self._weights), _FORMAT):
            attachments.items.append(name)
            attachments.note_weights(self._weights.values())
            attachments.add(name, image)
        else:
            return
        attachments.derive = partial(_describe, self.part, configs, keys)

    def _weights_for_a_file(self) -> dict[str, torch.Tensor]:
        model = self._model
        weights = model.state_dict()
        weights = dict(zip(wrappers.plain_keys(model, weights), weights.values(), strict=True))
        if self._is_adapter:
            if not isinstance(model.active_adapter, str):
                return {}
            weights = _adapter_among(model, weights)
        if not all(isinstance(t, torch.Tensor) and _is_plain(t) for t in weights.values()):
            return {}
        # A tied weight goes under its first key, as the library has it.
        firsts = {identity(tensor): key for key, tensor in reversed(weights.items())}
        return {key: tensor for key, tensor in weights.items() if firsts[identity(tensor)] == key}


def _adapter_among(model: Any, weights: dict[str, Any]) -> dict[str, Any]:
    """Returns the active adapter's weights by their keys in its file, which peft finds slowly."""
    adapter = model.active_adapter
    asked = [*weights], adapter, repr(model.peft_config[adapter])
    if (known := _adapter_keys.get(model)) and known[0] == asked:
        return {key: weights[own] for key, own in known[1].items()}
    own_keys = {id(tensor): key for key, tensor in weights.items()}
    # Left to decide on the embeddings, peft would ask the Hub for the base's vocabulary.
    found: dict[str, Any] = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(weights), adapter, save_embedding_layers=False
    )
    if all(id(tensor) in own_keys for tensor in found.values()):  # Some methods compute theirs.
        _adapter_keys[model] = asked, {key: own_keys[id(one)] for key, one in found.items()}
    return found


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_plain(tensor: torch.Tensor) -> bool:
    local = local_part(tensor)
    return type(local) is torch.Tensor and local.layout is torch.strided and raw.is_dense(local)


def _class_name(model: torch.nn.Module) -> str:
    return type(model).__name__.removeprefix("FSDP")


def _describe(
    part: str, configs: dict[str, Any], keys: list[str] | None, fields: Mapping[str, Any]
) -> dict[str, bytes]:
    """Runs on the writer's thread. With `keys` it makes an index, which must have all of those."""
    contents: dict[str, Any] = {}
    if keys is not None:
        files = {
            tensor_id.removeprefix(f"{part}/"): fields["files"].get(entry.get("file"))
            for tensor_id, entry in fields["tensors"].items()
            if tensor_id.startswith(f"{part}/")
        }
        if not (files.keys() >= {*keys} and all(files.values())):
            return {}
        total = sum({file["name"]: file["size"] for file in files.values()}.values())
        contents["model.safetensors.index.json"] = {
            "metadata": {"total_size": total},
            "weight_map": {key: file["name"] for key, file in files.items()},
        }
    try:
        for name, config in configs.items():
            is_adapters = not hasattr(config, "to_json_string")
            plain = config.to_dict() if is_adapters else json.loads(config.to_json_string())
            plain |= {"inference_mode": True} if is_adapters else {}
            contents[name] = without_credentials(plain)
        return {k: json.dumps(v, indent=2, default=sorted).encode() for k, v in contents.items()}
    except (TypeError, ValueError) as error:  # The checkpoint is whole without these files.
        logger.trouble("from_pretrained can't load this, as the config isn't JSON: %s", error)
        return {}
