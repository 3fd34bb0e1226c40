"""Parses other tools' checkpoint files, without running anything in them or reading their tensors.

`huggingface`, `dcp` and `weight_files` each read one layout into a `part_sorting.SavedState`, of
which `foreign_manifest` makes a manifest that `load/` reads like one of ours. Beneath them,
`torch_files` reads the container that `torch.save` writes, and `opcodes` and `pickles` read the
pickle in it. `foreign_files` does all the I/O, and `limits` bounds what a file may ask for.

After changing a reader, run `tests/checkpoint/layouts/fuzz.py`.
"""
