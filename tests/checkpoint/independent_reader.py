"""A reader written from docs/reference/format.md, which shares no code with Milepost.

Tensors come as (dtype, shape, bytes). Types that JSON lacks stay as their nodes.
"""

import itertools
import json
import math
import operator
import re

import safetensors
import xxhash


def unseal(data):
    fields = json.loads(data)
    assert xxhash.xxh3_64_hexdigest(data.partition(b"\n")[2]) == fields["checksum"]
    return fields


def place_of(folder, manifest, name):
    home = folder / f"attached.{manifest['save_id']}" / name
    directory = folder.parent.parent if folder.parent.name == ".milepost" else folder.parent
    return home if home.exists() else (directory if manifest["hosted"] else folder) / name


def read_file(folder, manifest, entry):
    name, step, is_attached = entry["name"], entry["chunk_size"], not entry["header_size"]
    data = (place_of(folder, manifest, name) if is_attached else folder / name).read_bytes()
    sums = [xxhash.xxh3_64_hexdigest(data[at : at + step]) for at in range(0, len(data), step)]
    assert (len(data), sums) == (entry["size"], entry["checksums"])
    if is_attached:
        return data
    return {key: bytes(tensor["data"]) for key, tensor in safetensors.deserialize(data)}


def read(folder, rank=0):
    """The step, the scores and the parts."""
    manifest = unseal((folder / "manifest.json").read_bytes())
    assert manifest["format_version"] in (1, 2)
    files = {label: read_file(folder, manifest, one) for label, one in manifest["files"].items()}

    def tensor(tensor_id):
        entry, key = manifest["tensors"][tensor_id], tensor_id.partition("/")[2]
        if "file" in entry:
            copies = manifest["copies"][entry["copies"]] if "copies" in entry else []
            own = [c for c in copies if int(c.rpartition(".")[2]) % manifest["world_size"] == rank]
            return entry["dtype"], entry["shape"], files[own[0] if own else entry["file"]][key]
        elements = {}
        for label, start, offsets, shape, *strided in entry.get("extents", ()):
            size = int(re.search(r"\d+|$", entry["dtype"])[0] or 8) // 8
            [strides] = strided or [[math.prod(shape[axis + 1 :]) for axis in range(len(shape))]]
            for index in itertools.product(*map(range, shape)):
                at = start + size * sum(map(operator.mul, index, strides))
                elements[*map(operator.add, index, offsets)] = files[label][at : at + size]
        for label, offsets, shape in manifest["layouts"][entry["layout"]] if not elements else ():
            data = files[label][key]
            size = len(data) // math.prod(shape)
            axes = [range(at, at + length) for at, length in zip(offsets, shape, strict=True)]
            for number, index in enumerate(itertools.product(*axes)):
                elements[index] = data[number * size : (number + 1) * size]
        return entry["dtype"], entry["shape"], b"".join(elements[i] for i in sorted(elements))

    def value(node):
        if not isinstance(node, dict):
            return [value(item) for item in node] if isinstance(node, list) else node
        ((tag, content),) = node.items()
        if tag in ("tensor", "parameter", "array"):
            return tensor(content if tag == "tensor" else content[0])
        if tag in ("dict", "ordered_dict", "counter") or tag.startswith("defaultdict"):
            pairs = content.items() if isinstance(content, dict) else content
            return {value(key): value(item) for key, item in pairs}
        if tag == "optimizer":
            return {"state": value(content["state"]), **value(content["rest"])}
        if tag == "tuple":
            return tuple(value(content))
        return int(content, 16) if tag == "int" else node

    scores = {name: float(score) for name, score in manifest["scores"].items()}
    for file in folder.glob(f"scores.{manifest['save_id']}.*.json"):
        scorer = file.stem.split(".", 2)[2]
        for name, score in unseal(file.read_bytes())["scores"].items():
            scores[f"{scorer}/{name}"] = float(score)
    parts = {name: value(trees[rank % len(trees)]) for name, trees in manifest["parts"].items()}
    return manifest["step"], scores, parts
