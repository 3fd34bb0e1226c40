"""Training data and random generators that resume exactly.

- `loader` is `mp.Loader`, whose position is a few numbers. It gets its batches from `indexing`, for
  a dataset with indices, or from `streams`. `default_seed` has it follow torch's seed.
- `adapter` makes any other loader resume, by loading its state, skipping indices or replaying.
- `adoption` puts the adapter inside a script's own loader, and `drawing` follows the loop.
  `counting` resumes what the loop counts by itself, as with `enumerate`, and both read its
  statements through `loop_source`.
- `endless` gives `mp.Trainer` either kind as batches without end, and `passes` gives evaluations
  one pass at a time.
- `fetching`, `workers`, `set_epoch` and `rng` serve both kinds: they load a batch, run worker
  processes, announce the epoch, and seed and save the global generators.
- `gathering` takes a batch out of arrays at once.
- `description` tells one loader's data from other data.
- `batches` looks into a batch of any structure, and `text_files` is `mp.read_text`.
"""
