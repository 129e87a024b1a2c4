"""How much memory and time each attempt asks for, and what to write into the profile."""
