site_name: moekit
site_dir: build/site
use_directory_urls: false
exclude_docs: tools/
not_in_nav: source/
hooks: [docs/tools/reference.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.superfences, toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false
            docstring_style: null
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Models: [transformers.md, formats.md, lora.md, cache.md, frameworks.md, llama-cpp.md, migration.md]
  - Layers: [python.md, expert-parallelism.md, c.md]
  - Background: [performance.md, numerics.md, troubleshooting.md, glossary.md]
  - Development: [architecture.md, contributing.md]
