"""Turns a step's hidden states into sampled tokens and logprobs."""
