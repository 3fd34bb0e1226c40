"""What the layers above need to know of torch's tensors, modules and optimizers.

- Bytes: `raw` reads them, and `fingerprints` tells whether they have changed.
- Kinds of tensor: `dtensors`, `subclasses` for torchao's, and `quantized` for bitsandbytes'.
- Modules: `weights` loads them, `buffers` follows changes of shape, `wrappers` finds their plain
  names, and `modes` and `explicit_eval` keep training and evaluation apart.
- `optimizers` reads and copies optimizers, and `backup` undoes a change to any of these.
- `private` wraps the private parts of torch that other packages need.
"""
