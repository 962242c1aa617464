"""The ops inside other libraries. Each integration imports its library only when it is itself imported."""
