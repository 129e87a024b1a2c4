"""The site: what a rule asks for, what the cluster allows, and where a request fits."""
