"""Measure single blocks, the optimizer and the links. Import this after `exec_adaptation()`."""
