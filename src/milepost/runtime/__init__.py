"""What a job needs of the processes that it runs in.

`distributed` lets ranks agree, over a `channel` that they set up through `rendezvous`. `signals`,
`launcher` and `child_process` handle how a process is stopped and how it starts others. `threads`
and `memory` serve saves and restores. Only `channel` and `rendezvous` import torch.
"""
