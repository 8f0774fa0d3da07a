"""The commands that read a project, and their stages."""
