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
      - Get answers:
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
          - guides/cluster.md
          - guides/replication.md
      - Grade them:
          - guides/grading.md
          - guides/labels.md
      - Test scores:
          - guides/analyze.md
          - guides/baselines.md
          - guides/own-scores.md
          - guides/notebook.md
          - guides/score-table.md
          - guides/comparing.md
          - guides/voting.md
          - guides/controls.md
          - guides/studies.md
      - Put a score to work:
          - guides/make-a-gate.md
          - guides/gate-in-a-service.md
          - guides/gate-for-streams.md
          - guides/gate-from-a-log.md
          - guides/cascade.md
  - Concepts:
      - concepts/length-control.md
      - concepts/lens.md
      - concepts/gate.md
      - concepts/which-answers-count.md
  - Reference:
      - reference/commands.md
      - reference/method.md
      - reference/statistics.md
      - reference/report.md
      - reference/score-tables.md
      - reference/grading.md
      - reference/labels.md
      - reference/gate.md
      - reference/baselines.md
      - reference/own-scores.md
      - reference/notebook.md
      - reference/comparing.md
      - reference/controls.md
      - reference/cascade.md
      - reference/studies.md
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
      - census.md
      - performance.md
      - evidence.md
      - design.md
