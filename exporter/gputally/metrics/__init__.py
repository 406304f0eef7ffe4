"""Every metric, declared once, and the ways in which they are written out."""
