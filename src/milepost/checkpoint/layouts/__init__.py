"""The ways in which a checkpoint can lie on disk, behind one protocol.

`protocol.CheckpointLayout` says what the rest of Milepost may ask of a checkpoint's files. `native`
implements it for Milepost's own folders, and `foreign` for Hugging Face's, for `torch.save` files
and for `torch.distributed.checkpoint`. `discovery` picks the layout for a path, and finds the saves
in another trainer's output folder. None of these imports torch until a foreign checkpoint is
opened, which the parsers in `readers/` do.

To support another tool, subclass `foreign.ForeignLayout` and list it in `discovery`.
"""
