"""`rapt generate`."""
