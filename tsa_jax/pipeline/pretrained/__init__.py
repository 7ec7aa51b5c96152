"""Runs and predictions over a frozen, pretrained network."""
