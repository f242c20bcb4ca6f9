"""`rapt bench`."""
