site_name: usmm_lightning
theme:
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences]
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_source: false, show_root_heading: true, show_root_full_path: false}
nav:
  - Quick start: index.md
  - Guides:
      - callback.md
      - surrogates.md
      - training.md
      - attacks.md
      - models.md
      - metrics.md
      - cli.md
      - recipes.md
  - Measurements:
      - strength.md
      - performance.md
      - gpu.md
      - reproduction.md
  - glossary.md
  - api.md
  - Development:
      - architecture.md
      - extending.md
      - contributing.md
