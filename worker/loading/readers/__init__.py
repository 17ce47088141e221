"""A reader for each format of weights. Each implements `Weights` of ../weights.py."""
