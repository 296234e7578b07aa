"""`Fit`, with its statistics, bands and summaries."""
