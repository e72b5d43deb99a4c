"""Runs a submission.py as it is submitted, in a process that believes that it has a B200."""
