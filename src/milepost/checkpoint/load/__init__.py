"""Reads a checkpoint's parts, into live objects or as new values. It works on any layout.

Start at `matching`, which pairs each node of the saved trees (`tree`) with the live value that it
is for, with `modules` and `optimizer_state` for those two kinds. Matching only plans: `restoration`
collects the misfits and the work, and changes the live state once there is no misfit.
`tensor_reader` moves the bytes, and `plain_tree` is the part of `tree` that needs no torch.

The rest is for special cases: `pipeline_stages` for a model that is split between ranks,
`deserialize` for objects such as enums and dataclasses, `read_cache` for followers, and
`translation`, `peft_adapters` and `foreign_optimizer` for other tools' state.
"""
