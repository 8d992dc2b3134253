"""Parameter studies over a grid."""
