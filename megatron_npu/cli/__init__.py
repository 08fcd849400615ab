"""The `megatron-npu` command: a module per subcommand, each with `add_arguments` and `run`."""
