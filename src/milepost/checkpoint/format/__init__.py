"""The files of a checkpoint, as docs/reference/format.md describes them.

`names` has the files' names, `manifest` and `notes` the manifest, `tensor_file` the safetensors
headers, and `chunks` the checked reading of their data. `slim` derives a manifest without the
optimizers. Nothing here imports torch.
"""
