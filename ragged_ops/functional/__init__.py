"""The ops as plain functions over rows, with no config and no batch."""
