"""A whole run: settings, phases, controls, resuming, results, and opening a trained model."""
