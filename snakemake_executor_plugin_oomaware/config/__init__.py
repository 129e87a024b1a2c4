"""What the user wrote: settings, partition files and profiles, read and checked."""
