"""Choose a parallel layout from a profile of single layers. Only `profiler/` needs torch."""
