"""Compare the logs of two runs."""
