"""Searches over a job's settings, on Ray Tune, and their report."""
