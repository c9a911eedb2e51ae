"""The sources of answers: our decode loop, vLLM, a chat server and saved files.

Each is a subclass of `source.Source`. `folders.open_run` finds or creates a source's run folder,
and `fill.fill` fills that with its answers.
"""

SOURCES = {"hf": "local:LocalSource", "vllm": "vllm:VllmSource", "api": "server:ServerSource"}
"""The module and class of each source that can be asked, by the name after `--model uspace-`.

The classes are imported only on use, so that a server's user does not wait for PyTorch to load.
"""
