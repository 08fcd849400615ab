"""Convert models to and from Hugging Face."""
