"""Read, write and convert checkpoints.

`formats/` knows the files on disk, and `huggingface/` the published models. Those two, and
`conversion`, which chooses between them, need no Megatron, no device and no process group. Only
`huggingface/loading.py`, which fills a live model, does.
"""
