"""Fitting weights for thousands of codes and words, from noisy counts and votes."""
