"""Answers that we did not decode: from a server or from files, with or without a replay."""
