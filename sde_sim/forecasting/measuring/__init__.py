"""The one part of the forecast that needs torch: from a model and its optimizer to a snapshot."""
