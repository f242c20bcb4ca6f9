"""`rapt plugin`: builds a vendor's plug-in from its folder."""
