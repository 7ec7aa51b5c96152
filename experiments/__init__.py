"""Benchmarks, and the commands behind the tables and figures."""
