# Zensical builds the site from this file: run `make docs`.
site_name: avalanche-realistic
site_description: Continual-learning methods and realistic tests for Avalanche
use_directory_urls: false  # so that site/index.html opens without a server
docs_dir: build/manual  # docs/site_pages.py writes it

theme:
  font: false
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]

validation:
  links: {not_found: warn, anchors: warn}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            extensions: [docs/site_docstrings.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - examples.md
  - Manual:
      - methods.md
      - adapters.md
      - strata.md
      - benchmarks.md
      - backbones.md
      - metrics.md
      - memory.md
      - audit.md
      - command-line.md
      - sweeps.md
      - reports.md
      - trained-models.md
      - adding-a-method.md
  - Measurements:
      - results.md
      - fidelity.md
      - performance.md
  - API reference:
      - api/methods.md
      - api/plugins.md
      - api/benchmarks.md
      - api/evaluation.md
      - api/runs.md
      - api/building-blocks.md
  - Project:
      - CHANGELOG.md
      - CONTRIBUTING.md
