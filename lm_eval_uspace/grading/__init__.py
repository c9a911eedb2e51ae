"""Whether an answer is right: string rules, judges, a task's metrics and a person's labels."""
