import io

import pytest
from tqdm import tqdm

from milepost.launch.job_processes import relay


def relayed(text):
    lines = []
    relay(io.BytesIO(text.encode()), lines.append).join()
    return lines


@pytest.mark.parametrize(
    ("written", "lines"),
    [
        ("one\n\n  two\r\n", ["one\n", "\n", "  two\n"]),
        ("1%\r2%\r", ["2%\n"]),
        ("killed in mid-li", ["killed in mid-li\n"]),
        ("\n\rinner\x1b[Aa warning\n", ["\n", "a warning\n"]),
    ],
)
def test_every_line_arrives_whole(written, lines):
    assert relayed(written) == lines


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_tqdms_bars_leave_the_outer_ones_last_state_and_the_messages(depth):
    written = io.StringIO()
    options = {"file": written, "mininterval": 0, "bar_format": "{desc} {n}/{total}"}

    def loop(level):
        for _ in tqdm(range(3), f"level {level}", leave=not level, **options):
            if level + 1 < depth:
                loop(level + 1)
        if level == min(1, depth - 1):
            tqdm.write("a message", written)

    loop(0)
    shown = [line.strip() for line in relayed(written.getvalue()) if line.strip()]
    assert shown.count("a message") == (3 if depth > 1 else 1)
    assert shown.count("level 0 3/3") == 1
    assert all(line == "a message" or line.startswith("level 0") for line in shown)
