"""The built-in experiments, which `milepost run` knows by name.

`charlm` is a character-level language model, `charlm_grow` trains it in stages, and `punctuator`
restores capitals and punctuation. They use only the public API, so each can be copied and changed.
These modules must keep their names, since a run's `run.json` records them.
"""
