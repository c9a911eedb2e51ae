"""Asking OpenAI-style chat servers, and reading their completions. Only a replay needs torch.

A server's JSON passes through `streaming` (if it came in chunks), `endpoints` and `dialects` (one
shape for all servers), `consistency` and `parsing` (a checked `Completion`), and then `reading` or
`replay` (a trace).
"""
