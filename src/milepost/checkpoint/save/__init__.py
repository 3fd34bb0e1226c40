"""The stages of a save, from a live state to a durable checkpoint. Start reading at `pipeline`.

These begin on the training loop's thread:

1. `capture` turns the state into trees of plain values and a list of tensors. `plan_cache` lets it
   reuse the last save's work.
2. `global_metadata` learns what the other ranks hold, and `replica_check` that replicas agree.
3. `grouping` guesses which tensors are *steady*, that is, unchanged from save to save, and `plan`
   decides which rank writes which bytes to which file.
4. `dedup` finds the files of steady tensors that an earlier checkpoint already holds.
5. `staging` cuts the other files into chunks, and gives each a place in a ring of host memory.
   `snapshot` copies them there, through `device_copies` from a GPU. `overlap` guards the copies
   that run on behind the next step.

On the writer's thread, `commit` then writes each chunk as it arrives, and rank 0 publishes the
manifest, in which `pipeline_merge` has joined the pipeline stages' trees.
"""
