"""`rapt info`: the devices and the providers."""
