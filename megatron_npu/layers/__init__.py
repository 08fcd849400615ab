"""Building blocks that the mirrors and the features share."""
