"""Reading a table's columns, and the episodes drawn from its rows."""
