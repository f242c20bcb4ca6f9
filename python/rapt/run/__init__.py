"""`rapt run`."""
