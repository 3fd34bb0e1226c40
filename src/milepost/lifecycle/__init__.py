"""The life of a training process, which is the same however its loop is written.

A *way in* is one's own loop (`checkpointer`), `milepost.Trainer`, or the plug-in for Transformers
or Lightning. Each says what its state is and where a step ends, and `life_cycle.LifeCycle` does the
rest: it resumes, saves, logs, keeps the status, handles signals and watches for stalls.
`exactness` makes each resume exact, or refuses it. `own_loop` and `reentry` add what a script's own
loop needs for that.
"""
