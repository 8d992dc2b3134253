"""Where the real optimizer settles: its update, linearised about its own fixed point."""
