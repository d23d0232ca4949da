# `make docs` builds the manual with Zensical.
site_name: Shardwright
site_dir: build/docs
use_directory_urls: false  # so that links work when the pages are opened as files
exclude_docs: "*.py"

nav:
  - Getting started: index.md
  - Training:
      - training.md
      - data.md
      - mixtures.md
      - fine-tuning.md
      - lora.md
      - objectives.md
      - any-model.md
      - checkpoints.md
      - monitoring.md
      - migration.md
  - Scaling:
      - planner.md
      - memory.md
      - layouts.md
      - zero.md
      - tensor.md
      - context.md
      - pipeline.md
      - experts.md
      - clusters.md
      - failures.md
      - local-sgd.md
  - Reference:
      - settings.md
      - api.md
      - models.md
      - formats.md
      - security.md
      - cost-model.md
      - performance.md
  - architecture.md

theme:
  font: false  # the pages load nothing from other hosts
  features: [content.code.copy, navigation.sections]

validation:
  links:
    not_found: warn
    anchors: warn

markdown_extensions:
  - tables
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
