"""Files for other programs: an adapter in another format, and a model's layout for the C library."""
