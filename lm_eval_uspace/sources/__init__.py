"""The sources of answers: our decode loop, vLLM, a chat server and saved files.

Each is a subclass of `source.Source`. `folders.open_run` finds or creates a source's run folder,
and `fill.fill` gets the answers from the source and stores them in that folder.
"""

SOURCES = {"hf": "local:LocalSource", "vllm": "vllm:VllmSource", "api": "server:ServerSource"}
"""The "module:class" of each source that generates answers. Saved files therefore have no entry.

The key is the end of the model's name in lm-eval: `--model uspace-hf` selects "hf". The classes are
given as strings and imported on first use, so that using a server does not load PyTorch.
"""
