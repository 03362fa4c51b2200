"""Image files, and what `faltung filter` does to them. Nothing here is public."""
