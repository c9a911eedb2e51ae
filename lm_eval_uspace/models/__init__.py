"""What a model is, as far as that can be told without its weights."""
