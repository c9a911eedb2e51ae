"""Where tokens come from. A back end takes jobs and gives them back with their tokens."""

BACKENDS = {"hf": "local:Local", "vllm": "vllm:Vllm", "api": "local:Given", "import": "local:Given"}
"""By the name that manifests store: the module and the class."""
