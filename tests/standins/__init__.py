"""Stand-ins for the vendors' devices and libraries. They share no code with Rapt."""
