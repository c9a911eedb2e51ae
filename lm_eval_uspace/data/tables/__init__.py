"""The one reader of users' files: their questions and their score tables."""
