"""The studies behind the commands `validate`, `bound`, `reality` and `spectrum`, with their pages and plots."""
