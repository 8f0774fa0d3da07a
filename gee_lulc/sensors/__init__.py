"""Sensor definitions: bands, mask rules and calibration."""
