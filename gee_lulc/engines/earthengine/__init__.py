"""The Earth Engine backend. No `ee` object is built before the client is connected."""
