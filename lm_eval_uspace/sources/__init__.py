"""Where answers come from. Each `Source` fills a run folder through the one `fill`."""

SOURCES = {"hf": "local:LocalSource", "vllm": "vllm:VllmSource", "api": "server:ServerSource"}
"""The module and class of each source that can be asked, by the name after `--model uspace-`.

They are named and not imported, since a server's user should not wait for PyTorch.
"""
