# The same checks as .ci/run, with the tools of the active environment: pip install -e '.[dev]'
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^lm_eval_uspace/.*\.py$
        pass_filenames: false
