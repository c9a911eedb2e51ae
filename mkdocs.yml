# The manual as a site. `mkdocs serve` shows it, and `mkdocs build --strict` checks it.
site_name: lm-eval-uspace
site_description: How much of an uncertainty score is only length?

# Pages link to .html files, so that the built site also opens from a folder, without a server.
use_directory_urls: false

theme:
  name: material
  font: false # The theme's own fonts would come from another host.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            allow_inspection: false # Read the source, and never import it.
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

# With --strict, each of these warnings is an error.
validation:
  absolute_links: warn
  anchors: warn
  not_found: warn
  omitted_files: warn
  unrecognized_links: warn

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/running.md
      - guides/models.md
      - guides/budgets.md
      - guides/own-questions.md
      - guides/passages.md
      - guides/any-task.md
      - guides/server.md
      - guides/importing.md
      - guides/other-tools.md
      - guides/python.md
      - guides/analyze.md
      - guides/cluster.md
      - guides/replication.md
      # Judging the answers, and deciding.
      - grading.md
      - baselines.md
      - own-scores.md
      - notebook.md
      - comparing.md
      - studies.md
      - gate.md
      - controls.md
      - cascade.md
  - Reference:
      - commands.md
      - method.md
      - statistics.md
      - report.md
      # Running and storing.
      - reference/running.md
      - reference/models.md
      - reference/budgets.md
      - reference/tasks.md
      - reference/builtin-tasks.md
      - reference/question-files.md
      - reference/file-formats.md
      - reference/servers.md
      - reference/importing.md
      - reference/run-folder.md
      - reference/python.md
      - reference/api.md
  - About:
      - results.md
      - performance.md
      - evidence.md
      - design.md
