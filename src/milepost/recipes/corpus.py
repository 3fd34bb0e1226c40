"""Loads the text that the recipes and examples learn from, and holds out its last tenth."""

from pathlib import Path

import milepost as mp


def load_text(path: Path | None, encoding: str | None, least: int) -> str:
    """Returns the file's text, or Python's own reference text if `path` is None.

    Raises UsageError if it can't be read, is blank, or has fewer than `least` characters.
    """
    if path is None:
        from pydoc_data.topics import topics

        text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))
    else:
        text = mp.read_text(path, encoding, encoding_option="--task.encoding")
    name = path or "The built-in text"
    if not text.strip():
        raise mp.UsageError(f"{name} is empty.")
    if len(text) < least:
        raise mp.UsageError(
            f"{name} is too short: it has {len(text):,} characters, and needs {least:,}."
        )
    return text


def split_range(length: int, split: str) -> range:
    """Returns a split's indices: the first nine tenths for "train", and the rest for "dev".

    Raises UsageError for any other split.
    """
    if split not in ("train", "dev"):
        raise mp.UsageError(f"This recipe has the splits train and dev, not {split}.")
    border = length * 9 // 10
    return range(border) if split == "train" else range(border, length)
