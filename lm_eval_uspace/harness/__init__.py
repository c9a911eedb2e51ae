"""All that touches lm-eval: registration, the models, the task, filters and aggregations."""
