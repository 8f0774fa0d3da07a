"""Maps of several periods that are consistent with each other."""
