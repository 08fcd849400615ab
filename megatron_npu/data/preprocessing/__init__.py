"""Tokenize a corpus into Megatron's indexed datasets."""
