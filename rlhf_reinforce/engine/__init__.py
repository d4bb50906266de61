"""Runs the model: sampling, and hidden states for the learner. `startup.py` is the way in."""
