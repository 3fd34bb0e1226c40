"""`mp.read_text`, which reads a text file alike however an editor on any system has saved it.

The recipes and the examples read their training text with it.
"""

import io
import json
import os

from milepost.errors import UsageError, require
from milepost.storage import locate


def read_text(
    path: str | os.PathLike[str], encoding: str | None = None, *, encoding_option: str | None = None
) -> str:
    """Reads a whole text file.

    Args:
        path: A local path, or the URL of an object.
        encoding: The file's encoding. By default it is UTF-8, or what a byte-order mark says.
        encoding_option: The name of the option by which the program's users set `encoding`, for
            the error about a wrong encoding.

    Returns:
        The text, without a byte-order mark, and with every line end as `\\n`.

    Raises:
        UsageError: The file can't be read or isn't text in that encoding, or Python doesn't know
            the encoding.
    """
    location = locate(path)
    advice = "Save it as UTF-8"
    if encoding_option:
        advice += f", or set {encoding_option} to its encoding, such as cp1252 or utf-16-le"
    try:
        data = location.read()
        # JSON allows the same Unicode encodings and byte-order marks as text editors write.
        codec = encoding or json.detect_encoding(data)
        text = io.StringIO(data.decode(codec), newline=None).read()
    except OSError as error:
        raise UsageError(f"{location} can't be read: {error.strerror or error}.") from None
    except LookupError:
        raise UsageError(f"{encoding!r} isn't a text encoding that Python knows.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{location} isn't {codec} text (line {line}). {advice}.") from None
    # Without a mark, zero bytes may be UTF-16 or binary data, and either guess could be wrong.
    is_guessed = not encoding and codec.endswith(("-le", "-be"))
    require(
        not is_guessed and "\0" not in text,
        f"{location} has zero bytes, so it is binary, or UTF-16 without a byte-order mark. "
        f"{advice}.",
    )
    return text.removeprefix("\ufeff")
