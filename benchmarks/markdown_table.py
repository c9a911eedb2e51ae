"""Printing of Markdown tables, which is how most benchmarks give their results."""


def print_row(*cells: object) -> None:
    """Print one row of a table at once, since the next can take minutes."""
    print("| " + " | ".join(str(cell) for cell in cells) + " |", flush=True)


def print_header(*column_names: str) -> None:
    """Begin a table, after an empty line."""
    print()
    print_row(*column_names)
    print("|---" * len(column_names) + "|")
