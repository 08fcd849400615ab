"""LoRA: y = Wx + (alpha / r) BAx, with W frozen.

A and B become parameters of the layer that holds W, so its name and its class do not change.
"""
