"""A model of what NFS clients see of each other's work, as a FUSE file system."""
