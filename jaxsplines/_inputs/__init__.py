"""Convert and check what callers pass in. Everything here runs on the host, before `jit`."""
