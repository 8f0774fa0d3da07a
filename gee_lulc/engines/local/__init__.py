"""The local backend, which reads catalogues and files tile by tile and needs no account."""
