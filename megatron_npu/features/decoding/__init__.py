"""Generate tokens with a GPT, over a cache of keys and values."""
