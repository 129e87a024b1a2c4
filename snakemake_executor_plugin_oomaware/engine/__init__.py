"""Each job from its hand-over to its end: attempts, packs, adoption and controllers."""
