"""Only a parent of `gated_delta_net`."""
