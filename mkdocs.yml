# `make docs` copies the pages and examples into docs_dir as they lie here, so their links work in both places.
site_name: tokenfeed
docs_dir: build/site-source
site_dir: build/site
use_directory_urls: false
strict: true
validation: { anchors: warn, omitted_files: warn, unrecognized_links: warn }
theme: { name: material, font: false, features: [navigation.sections, content.code.copy] }
markdown_extensions: [pymdownx.superfences, pymdownx.highlight, { toc: { toc_depth: 3 } }]
hooks: [docs/reference.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/types]
          options:
            filters: ["!^_"]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warnings: false }
nav:
  - README.md
  - Start: [docs/tutorial.md, docs/concepts.md, docs/promises.md]
  - Build: [docs/inputs.md, docs/building.md, docs/tokenizers.md, docs/views.md]
  - Train:
      - docs/layouts.md
      - docs/models.md
      - docs/recipes.md
      - docs/runs.md
      - docs/storage.md
      - docs/trainers.md
      - docs/frameworks.md
      - docs/jobs.md
      - docs/chat.md
      - docs/faults.md
  - Look up: [docs/reference.md, docs/performance.md, docs/format.md, CHANGELOG.md, CONTRIBUTING.md]
