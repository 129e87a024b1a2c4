"""The values that the parts pass to each other. Memory is in MB, `runtime` in minutes."""
