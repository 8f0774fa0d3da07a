"""Fitted estimators as plain arrays."""
