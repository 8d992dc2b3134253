"""What the features' pages and plots share. It knows no feature: each builds its own `Page` and draws its own plots."""
