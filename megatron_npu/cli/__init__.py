"""The `megatron-npu` command. It only parses arguments and prints; the tools do the work.

Each subcommand is a module whose docstring is its help. It has `add_arguments(parser)`, and
`run(args)`, which returns the exit status. It may also set:

- `BAD_INPUT`: the exit status when one of our errors is raised, in the place of 1.
- `TAKES_MEGATRONS_FLAGS`: unknown flags are passed on as `args.megatron_flags`, and not refused.

A subcommand imports whatever needs torch inside `run`, so that `--help` answers at once.
"""
