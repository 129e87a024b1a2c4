"""Which partition a request goes to, and how much of it the cluster can grant."""
