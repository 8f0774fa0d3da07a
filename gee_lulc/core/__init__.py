"""The value types that the other packages exchange."""
