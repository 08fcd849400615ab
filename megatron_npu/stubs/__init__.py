"""Stand-ins for the packages that Megatron expects on a GPU machine. They compute or raise."""
