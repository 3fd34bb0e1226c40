"""What a job needs of the processes that it runs in.

`distributed` lets ranks agree, over a `channel` that they set up through `rendezvous`. `signals`,
`launcher` and `child_process` handle how a process is stopped and how it starts others. `threads`
and `memory` serve saves and restores. `allowances` has what a resume may differ in, and `callers`
finds the user's own code. `check_orders` are those of `milepost check`. Only `channel` and
`rendezvous` import torch.
"""
