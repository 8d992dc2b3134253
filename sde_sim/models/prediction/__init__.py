"""Where the real optimizer settles."""
