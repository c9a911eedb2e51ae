"""From a trace to its uncertainty scores, status and verdict."""
