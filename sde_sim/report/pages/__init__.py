"""What each command shows: an answer, a table, notes and figures."""
