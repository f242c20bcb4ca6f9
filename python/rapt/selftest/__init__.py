"""`rapt selftest`: providers against `reference`, on this machine."""
