"""How much memory and time each attempt asks for."""
