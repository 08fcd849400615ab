"""`emulate --races`: find accesses that nothing orders, and ranks that would hang."""
