"""Tools that check a machine or a run."""
