"""Scored records as people read them, in a terminal or on a page. Nothing here loads torch."""
