"""Convert models to and from Hugging Face, one tensor at a time.

`families/` has one file for each architecture, which says how its config and its weights map to
Megatron's. The other modules know no architecture: `importing` and `exporting` follow what the
family says.
"""
