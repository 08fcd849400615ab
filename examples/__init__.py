"""A package, so that it wins over the folder of the same name in a Megatron-LM checkout."""
