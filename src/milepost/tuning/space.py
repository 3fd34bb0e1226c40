"""Parses and checks the values that a study searches, as given by `--search KEY=KIND:…`.

A trial's values are kept as words, just as they would be typed on the command line.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from milepost.errors import UsageError, require, suggest
from milepost.experiment.config import params, provenance
from milepost.experiment.config.params_file import Unquoted
from milepost.experiment.experiment import Experiment
from milepost.scrubbing import without_secrets

_FORMS = {
    "float": "float:LOW:HIGH",
    "log": "log:LOW:HIGH",
    "int": "int:LOW:HIGH[:STEP]",
    "logint": "logint:LOW:HIGH",
    "choice": "choice:A,B,…",
}
_COMBINATIONS = 200
"""How many settings of the other keys a value is tried with before it is refused."""


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included, on a linear or a logarithmic scale."""

    low: float
    high: float
    log: bool
    step: int | None
    """None for real numbers."""

    def probes(self) -> list[str]:
        """Returns values to check: both ends, and for reals a fraction, which an int refuses."""
        inside = [] if self.step else [self.low + (self.high - self.low) / math.pi]
        return [repr(value) for value in (self.low, self.high, *inside)]

    def __str__(self) -> str:
        kind = ("logint" if self.log else "int") if self.step else "log" if self.log else "float"
        step = f":{self.step}" if self.step and self.step > 1 else ""
        return f"{kind}:{self.low!r}:{self.high!r}{step}"


@dataclass(frozen=True)
class Choice:
    """A list of values to choose from, each as it would be typed."""

    words: tuple[str, ...]

    def probes(self) -> list[str]:
        """Returns the values to check, which are all of them."""
        return list(self.words)

    def __str__(self) -> str:
        return f"choice:{','.join(self.words)}"


Space = Mapping[str, Range | Choice]


def parse_space(specs: Iterable[str]) -> Space:
    """Parses texts like `task.lr=log:1e-4:1e-2` into a space, with its keys in sorted order.

    It raises `UsageError` for one that is malformed, repeats a key or holds a secret.
    """
    space: dict[str, Range | Choice] = {}
    for spec in specs:
        key, equals, text = spec.partition("=")
        choices = _split_outside_brackets(text.removeprefix("choice:")) if "choice:" in text else []
        require(
            without_secrets(choices, key) == choices,
            "--search can't hold a token or a URL's credentials, as its values are stored. "
            "Put them in the environment.",
        )
        require(key and equals, f"--search {spec}: write it like task.lr=log:1e-4:1e-2.")
        key = key.replace("-", "_")
        require(key not in space, f"--search has {key} twice.")
        require(key != "reporting_job", "reporting_job can't be searched: trials wouldn't compare.")
        try:
            space[key] = _parse_values(text)
        except UsageError as error:
            raise UsageError(f"--search {spec}: {error}") from None
    return dict(sorted(space.items()))


def with_values(experiment: Experiment, words: Mapping[str, str]) -> Experiment:
    """Returns the experiment with a trial's values, each read just as the command line would."""
    return provenance.with_overrides(
        experiment, {key: Unquoted(word) for key, word in words.items()}
    )


def check_space(space: Space, experiment: Experiment) -> None:
    """Raises `UsageError` for a choice, or an end of a range, that no trial could use."""
    for key, values in space.items():
        for word in values.probes():
            errors: list[UsageError] = []
            for others in _other_values(space, without=key):
                try:
                    changed = with_values(experiment, others | {key: word})
                    break
                except UsageError as error:
                    errors.append(error)
            else:
                raise UsageError(f"--search {key}={values}: {errors[0]}")
            require(
                isinstance(values, Choice) or not isinstance(params.flatten(changed).get(key), str),
                f"--search {key}={values}: {key} isn't a number. Use {_FORMS['choice']}",
            )


def _other_values(space: Space, without: str) -> Iterator[dict[str, str]]:
    """Yields values of the other keys to try a value with: their defaults, then searched ones.

    A width, say, may be valid only with one of the searched head counts.
    """
    yield {}
    others = {key: values.probes() for key, values in space.items() if key != without}
    for key, words in others.items():
        yield from ({key: word} for word in words)
    for combination in itertools.islice(itertools.product(*others.values()), _COMBINATIONS):
        yield dict(zip(others, combination, strict=True))


def _parse_values(text: str) -> Range | Choice:
    kind, _, rest = text.partition(":")
    require(
        kind in _FORMS,
        f"there is no kind {kind!r}.{suggest(kind, _FORMS)} Use {', '.join(_FORMS.values())}",
    )
    if kind != "choice":
        return _parse_range(kind, rest.split(":"))
    words = _split_outside_brackets(rest)
    require(all(words), f"a choice is empty. Write {_FORMS[kind]}")
    require(len(set(words)) == len(words), "a choice is given twice.")
    return Choice(tuple(words))


def _parse_range(kind: str, words: Sequence[str]) -> Range:
    is_whole, log = kind.endswith("int"), kind.startswith("log")
    try:
        numbers = [float(word) for word in words]
    except ValueError:
        numbers = []
    require(
        len(numbers) in ((2, 3) if kind == "int" else (2,)) and all(map(math.isfinite, numbers)),
        f"write {_FORMS[kind]}, with finite numbers.",
    )
    if is_whole:
        require(all(n.is_integer() for n in numbers), f"{kind} takes whole numbers.")
        numbers = [int(number) for number in numbers]
    low, high, step, *_ = *numbers, 1
    require(low < high, "LOW must be below HIGH.")
    require(low > 0 or not log, "a logarithmic range must start above 0.")
    require(
        not is_whole or (step > 0 and (high - low) % step == 0),
        "STEP must be above 0, and lead from LOW to HIGH exactly.",
    )
    return Range(low, high, log, int(step) if is_whole else None)


def _split_outside_brackets(text: str) -> list[str]:
    words, depth = [""], 0
    for character in text:
        depth += (character in "[({") - (character in "])}")
        if character == "," and not depth:
            words.append("")
        else:
            words[-1] += character
    require(not depth, "its brackets don't match.")
    return [word.strip() for word in words]
