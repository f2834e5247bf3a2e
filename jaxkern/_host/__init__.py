"""What runs on the host, around a compiled program: reading arrays, tracing code, padding and precision."""
