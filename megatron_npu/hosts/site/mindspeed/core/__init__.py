"""Only a parent of `ssm.gated_delta_net`."""
