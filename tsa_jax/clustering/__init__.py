"""Grouping tasks: k-means, a test for separate groups, and routes from tasks to clusters."""
