"""A model on local weights: detection, loading, the decode engine and the lens."""
