"""Turn recorded attempts into summaries, files and advice."""
