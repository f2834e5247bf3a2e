"""The shell's tools, which run on the host: reading arrays, tracing code, padding, compiling and precision."""
