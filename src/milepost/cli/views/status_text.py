"""The text that `milepost status` prints for a run or a study, made from the facts of `--json`."""

from collections import Counter
from contextlib import suppress

from milepost.checkpoint import CheckpointFacts
from milepost.cli.views.formatting import count, one_line, paint, scores_text, size, table
from milepost.run import goodput
from milepost.run.reading.run_status import JobFacts, MirrorFacts, RunFacts
from milepost.run.stall import duration
from milepost.tuning.study_status import StudyFacts, best_of

_MOST_CHECKPOINTS = 20


def run_text(facts: RunFacts, counted_again: int) -> str:
    """Returns a run's status: its progress, jobs, checkpoints, goodput and problems.

    `counted_again` is how many bytes of the checkpoints' sizes are repeats of shared files.
    """
    sections = [
        [_headline(facts), *_progress_lines(facts), *_mirror_lines(facts["mirror"])],
        table(["job", "state", "latest", "lag", "note"], _job_rows(facts)),
        _checkpoint_lines(facts["checkpoints"], counted_again),
        _goodput_lines(facts),
        [_warning(problem) for problem in facts["problems"]],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _warning(problem: str) -> str:
    return f"{paint('warning:', 'warning')} {one_line(problem, 500)}"


def _headline(facts: RunFacts) -> str:
    fields = [f"step {facts['step']:,}" + (f" of {facts['steps']:,}" if facts["steps"] else "")]
    if (stages := facts["stages"] or 1) > 1 and facts["stage"] is not None:
        fields.append(f"stage {facts['stage']} (the last is {stages - 1})")
    if facts["seconds_left"] is not None:
        fields.append(f"{duration(facts['seconds_left'])} left")
    name, state = paint(one_line(facts["path"], 1000), "heading"), one_line(facts["state"])
    return f"{name}: {paint(state, state)}, {', '.join(fields)}"


def _progress_lines(facts: RunFacts) -> list[str]:
    risk, state = facts["at_risk"], facts["state"]
    amount = count(risk["steps"], "step")
    if risk["steps"] and risk["seconds"]:
        amount += f" ({duration(risk['seconds'])})"
    start = "the start" if risk["checkpoint"] is None else f"step {risk['checkpoint']:,}"
    if facts["kind"] == "checkpoints" and not risk["steps"] and state == "running":
        return [f"A crash now would go back to {start}."]  # Its loop may be further on.
    if state in ("running", "stalled"):
        return [f"A crash now would lose {amount}, back to {start}."]
    if state in ("dead", "failed", "stopped") or risk["steps"]:
        return [
            f"A resume starts from {start}" + (f", and redoes {amount}." if risk["steps"] else ".")
        ]
    return []


def _mirror_lines(mirror: MirrorFacts | None) -> list[str]:
    if not mirror:
        return []
    held = "no checkpoint" if mirror["step"] is None else f"step {mirror['step']:,}"
    if behind := mirror["lag_checkpoints"]:
        held += f", and lags by {count(behind, 'checkpoint')}, {count(mirror['lag_steps'], 'step')}"
    lines = [f"The mirror {one_line(mirror['path'], 1000)} has {held}."]
    if problem := mirror["problem"]:
        lines.append(f"{paint('It is failing:', 'warning')} {one_line(problem, 500)}")
    return lines


def _job_rows(facts: RunFacts) -> list[list[str]]:
    rows = []
    for name in {**facts["jobs"], **facts["sidecars"]}:
        job = facts["jobs"].get(name)  # A plain directory's followers keep no record.
        latest, lag = "", ""
        if job and name == "trainer":
            metrics = facts["metrics"]
            latest = scores_text({k: metrics[k] for k in ("loss", "steps/sec") if k in metrics})
        elif job and facts["kind"] == "checkpoints":
            latest = scores_text(facts["metrics"])
        if sidecar := facts["sidecars"].get(name):
            if (step := sidecar["scored_step"]) is not None:
                latest = f"step {step:,}: {scores_text(sidecar['scores'])}".removesuffix(": ")
            lag = "none"
            if behind := sidecar["lag_checkpoints"]:
                lag = f"{count(behind, 'checkpoint')}, {count(sidecar['lag_steps'], 'step')}"
        rows.append([name, job["state"] if job else "", latest, lag, _note(job) if job else ""])
    return rows


def _note(job: JobFacts) -> str:
    if job["state"] == "dead" and job["seen_seconds_ago"] is not None:
        return f"last seen {duration(job['seen_seconds_ago'])} ago"
    return f"pid {job['pid']} on {job['host']}" if job["state"] == "running" else job["reason"]


def _checkpoint_lines(saved: list[CheckpointFacts], counted_again: int) -> list[str]:
    """A long list is cut to the newest, and any older ones that are the best or are damaged."""
    shown = [c for c in saved[:-_MOST_CHECKPOINTS] if "best" in c["kept"] or c["damage"]]
    shown += saved[-_MOST_CHECKPOINTS:]
    rows = [
        [
            f"{c['step']:,}",
            "damaged" if c["damage"] else "" if c["resumable"] else "no optimizer",
            "" if c["bytes"] is None else size(c["bytes"]),
            "" if c["age_seconds"] is None else duration(c["age_seconds"]),
            scores_text(c["scores"]),
            ", ".join(c["kept"]) or ("" if c["damage"] else "no rule"),
        ]
        for c in shown
    ]
    lines = table(["checkpoint", "state", "size", "age", "scores", "kept for"], rows)
    if hidden := len(saved) - len(shown):
        lines.append(f"and {hidden:,} older, which --json lists")
    if counted_again:
        summed = sum(c["bytes"] or 0 for c in saved)
        taken = size(summed - counted_again)
        lines.append(f"They share files, so together they take {taken}, not {size(summed)}.")
    return lines or ["No checkpoint yet."]


def _goodput_lines(facts: RunFacts) -> list[str]:
    split = facts["goodput_seconds"]
    if not (total := sum(split.values())):
        return []
    rows = [
        [goodput.LABELS[name], duration(seconds), f"{seconds / total:.1%}"]
        for name, seconds in split.items()
        if seconds / total >= 0.0005 or name == "saving"
    ]
    restarts = f", {count(facts['restarts'], 'restart')}" if facts["restarts"] else ""
    return table(["wall time", duration(total) + restarts, "share"], rows)


def study_text(facts: StudyFacts) -> str:
    """Returns a study's status: a table of its trials, the best one, and any problems."""
    trials, state, keys = facts["trials"], facts["state"], list(facts["search"])
    counts = Counter(trial["state"] for trial in trials)
    if (unbegun := facts["planned_trials"] - len(trials)) > 0:
        counts["to come"] = unbegun
    tally = one_line(", ".join(f"{count} {name}" for name, count in counts.items()))
    name = paint(one_line(facts["path"], 1000), "heading")
    rows = [
        [
            f"{trial['number']}{' *' if trial['number'] == facts['best'] else ''}",
            trial["state"],
            "" if trial["value"] is None else f"{trial['value']:.5g}",
            f"{trial['trained_steps']:,}",
            *(rounded(trial["params"].get(key, ""), facts["search"][key]) for key in keys),
            one_line(trial["reason"], 100),
        ]
        for trial in trials
    ]
    heading = ["trial", "state", f"{facts['mode']} {facts['metric']}", "steps", *keys, "note"]
    lines = [f"{name}: {paint(state, state)}, {tally}", "", *table(heading, rows)]
    if best := best_of(facts):
        score = f"{facts['metric']} {best['value']:.6g} at step {best['step']}"
        lines += ["", one_line(f"Best: {best['path']} ({score})", 1000)]
    for problem in facts["problems"]:
        lines += ["", _warning(problem)]
    return "\n".join(lines).rstrip()


def rounded(word: str, values: object) -> str:
    """Shortens a trial's value, if `values`, its `--search` text, is a range of real numbers."""
    if str(values).startswith(("float:", "log:")):
        with suppress(ValueError):
            return f"{float(word):.4g}"
    return word
