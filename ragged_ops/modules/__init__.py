"""Each op's meaning: its base class, which validates a call, and its registry."""
