"""Find scenes, and establish their bands, masks and calibration."""
