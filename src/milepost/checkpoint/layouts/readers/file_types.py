"""The names that other tools give their files, and the first bytes of formats that aren't read.

An intact file in such a format gets an error that names the format, and isn't called damaged. The
layouts recognize checkpoints by these names, so this module doesn't import torch.
"""

import re
from collections.abc import Iterable

INDEX = ".index.json"
DCP_METADATA = ".metadata"
TRAINER_STATE = "trainer_state.json"
"""The last file that Transformers' Trainer writes of a checkpoint."""

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", INDEX)
_PRETRAINED = [
    f"{stem}{index}"
    for stem in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    )
    for index in ("", INDEX)
]
NUMBERED = re.compile(r"checkpoint-[0-9]{1,18}")
"""The name of a folder that Transformers' Trainer saves."""

HEAD_BYTES = 512

_BY_HEAD = {
    rb"\x89HDF": "an HDF5 file, as Keras writes them",
    rb"GGUF|lmgg|tjgg": "a GGUF or GGML file",
    rb"\x93NUMPY": "a NumPy .npy file",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|\x04\x22\x4d\x18": "a compressed file",
    rb".{257}ustar": "a tar archive",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ET[0-9]{2}": "an ExecuTorch program",
    rb"\x08[\x01-\x20][\x12\x1a\x28\x3a]": "an ONNX model",
    rb"[\x81-\x8f][\xa1-\xbf][ -~]|\xde..[\xa1-\xbf]": "a msgpack file, as Flax writes them",
    rb"\x80[\x02-\x05](.{30}|.*\.\Z)": "a plain pickle",
    rb"\s*<(!DOCTYPE|!doctype|html|\?xml)": "a web page",
}
_BY_NAME = {
    r"\.onnx$": "an ONNX model",
    r"\.msgpack$": "a msgpack file",
    r"\.(pb|index|data-[0-9]+-of-[0-9]+)$": "a TensorFlow file",
}
_BY_ENTRY = {
    r"constants\.pkl": "a TorchScript program",
    r"archive_format|serialized_exported_program\.json": "a .pt2 program of torch.export",
    r"model\.weights\.(h5|npz)": "a Keras model",
    r".*\.npy": "a NumPy .npz archive",
}


def weights_among(listing: list[str]) -> list[str]:
    """Of these names, those that `save_pretrained` gives to weights or to an index of shards."""
    return [name for name in _PRETRAINED if name in listing]


def of_file(name: str, head: bytes) -> str | None:
    """Names the format of a file that is neither torch's nor safetensors, if it is a known one.

    `head` is the file's first `HEAD_BYTES`.
    """
    kinds = [kind for start, kind in _BY_HEAD.items() if re.match(start, head, re.DOTALL)]
    kinds += [kind for end, kind in _BY_NAME.items() if re.search(end, name)]
    return next(iter(kinds), None)


def of_archive(entries: Iterable[str]) -> str | None:
    """Names the format of a zip archive from its entries. None if `torch.save` wrote it."""
    names = {name.rpartition("/")[2] for name in entries}
    for entry, kind in _BY_ENTRY.items():
        if any(map(re.compile(entry).fullmatch, names)):
            return kind
    return None if names & {"data.pkl", "byteorder"} else "a zip archive of other files"
