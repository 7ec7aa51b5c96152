"""Regression and classification on the rows of a table."""
