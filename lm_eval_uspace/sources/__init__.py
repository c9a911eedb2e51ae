"""The sources of answers: our decode loop, vLLM, a chat server and saved files.

Each is a subclass of `source.Source`. `folders.open_run` finds or creates a source's run folder,
and `fill.fill` gets the answers from the source and stores them in that folder.
"""

SOURCES = {"hf": "local:LocalSource", "vllm": "vllm:VllmSource", "api": "server:ServerSource"}
"""The sources that can generate answers, as "module:class" within this package.

lm-eval's flag `--model uspace-hf` selects the key "hf", and so on. The classes are given as strings
and imported on first use, so that using a server does not load PyTorch.
"""
