"""Comparing what a release stored with what is read from it today."""

import msgspec

# The counter of a resizing in place, and three variables that now travel with all the others.
NO_LONGER_NEEDED = ("revision", "carried")


def lost(read, kept, where=""):
    """The stored values that reading did not give back. A later release may add fields."""
    if read is ...:
        return [] if where.rpartition("/")[2] in NO_LONGER_NEEDED else [where]
    if isinstance(kept, dict):
        fields = read._asdict() if isinstance(read, tuple) else msgspec.to_builtins(read) or {}
        pairs = [(name, fields.get(name, ...), value) for name, value in kept.items()]
    elif isinstance(kept, list) and len(read) == len(kept):
        pairs = list(zip(range(len(kept)), read, kept, strict=True))
    else:
        return [] if read == kept else [where]
    return [place for key, *both in pairs for place in lost(*both, f"{where}/{key}")]
