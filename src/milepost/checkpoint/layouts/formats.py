"""Names the formats that Milepost doesn't read, so that an intact file isn't called damaged."""

import re
from collections.abc import Iterable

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


def of_file(name: str, head: bytes) -> str | None:
    """The format of a file that is neither torch's nor safetensors, from its first bytes."""
    kinds = [kind for start, kind in _BY_HEAD.items() if re.match(start, head, re.DOTALL)]
    kinds += [kind for end, kind in _BY_NAME.items() if re.search(end, name)]
    return next(iter(kinds), None)


def of_archive(entries: Iterable[str]) -> str | None:
    """The format of a zip archive, from its entries' names. None where `torch.save` wrote it."""
    names = {name.rpartition("/")[2] for name in entries}
    for entry, kind in _BY_ENTRY.items():
        if any(map(re.compile(entry).fullmatch, names)):
            return kind
    return None if names & {"data.pkl", "byteorder"} else "a zip archive of other files"
