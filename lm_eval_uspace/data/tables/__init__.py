"""The reader of the tables that users supply: questions, score tables and labels."""
