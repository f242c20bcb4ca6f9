"""Other libraries' interfaces, on Rapt."""
