"""Prediction with a trained model: requests, top-k selection, calibration and result tables."""
