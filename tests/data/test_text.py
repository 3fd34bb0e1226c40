import pytest

import milepost as mp

TEXT = "Première ligne\nsecond line\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_mark_and_any_line_ends_give_the_same_text(tmp_path, encoding, line_end):
    (tmp_path / "t").write_bytes(("\ufeff" + TEXT.replace("\n", line_end)).encode(encoding))
    assert mp.read_text(tmp_path / "t") == TEXT


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", TEXT), ("utf-16-le", "plain\n")])
def test_another_encoding_names_the_option_that_reads_it(tmp_path, encoding, text):
    (tmp_path / "t").write_bytes(text.encode(encoding))
    with pytest.raises(mp.UsageError, match="set --encoding to"):
        mp.read_text(tmp_path / "t", encoding_option="--encoding")
    assert mp.read_text(tmp_path / "t", encoding) == text


@pytest.mark.parametrize(
    ("content", "encoding", "cause"),
    [
        (TEXT.encode("utf-16-be"), None, "UTF-16 without a byte-order mark"),
        (b"some text\0\0\0", None, "zero bytes"),
        (b"\xef\xbb\xbfone\ntwo\ncaf\xe9", None, "line 3"),
        (b"text", "utf-9", "isn't a text encoding"),
    ],
)
def test_a_file_that_cannot_be_read_for_certain_names_the_cause(tmp_path, content, encoding, cause):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(mp.UsageError, match=cause):
        mp.read_text(tmp_path / "t", encoding)
