"""Corpora, conversations and tokenizers."""
