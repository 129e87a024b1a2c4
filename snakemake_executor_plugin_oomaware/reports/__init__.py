"""Summaries, files and pages that are made of recorded attempts."""
