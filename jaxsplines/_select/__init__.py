"""`select`: a choice among bases."""
