"""What lm-eval calls: registration, the models, the task, filters and aggregations."""
