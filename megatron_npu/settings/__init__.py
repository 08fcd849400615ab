"""The run's settings: our options, MindSpeed's flags, and the rules between them."""
