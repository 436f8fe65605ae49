"""Attention with an online softmax, so that the scores never reach memory."""
