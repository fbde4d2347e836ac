"""Explanations of predictions: the paths and analogies that support an answer."""
