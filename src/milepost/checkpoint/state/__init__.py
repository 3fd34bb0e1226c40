"""What a state may hold, and how each kind of value is stored. Saving and loading both use this.

`parts` checks and walks a state. `values` and `tags` have the plain values, `objects` such things
as dataclasses and generators, and `optimizer_form` the optimizers. `attributes` finds what training
has changed in an object beside its state dict.
"""
