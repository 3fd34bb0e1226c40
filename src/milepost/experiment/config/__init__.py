"""Turns an experiment into text and back, so that every job and every resume has the same one.

- `params` flattens it into dotted keys. `overrides` changes those, from flags or `params_file`.
- `provenance` knows where it came from: a name that `importing` loads, or a `blueprint`.
- `run_record` writes both into `run.json` and reads them back, with `secrets` kept out.
- `changes` decides which differences a resume may have, and `epoch_length` turns epochs into steps.
"""
