"""The run's settings: our options, MindSpeed's flags, and the rules between them.

A command line passes through four stages, in this order:

1. `translate` rewrites MindSpeed's flags as Megatron's.
2. `check` changes nothing, and reports all that is wrong at once.
3. `resolve` decides the values that follow from the others, each independently of the rest.
4. `training.global_vars.prepare` opens files, tokenizes and seeds, after Megatron's validation.

The first three need no file to exist. `config` runs the second and third on a TransformerConfig.
"""
