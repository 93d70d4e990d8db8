"""Batches, sampling, image files and labels files."""
