"""Following each attempt from its submission to its one outcome."""
