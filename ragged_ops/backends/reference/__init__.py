"""The textbook formulas under plain autograd."""
