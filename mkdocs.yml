# `make docs` builds this site. A new page in docs/ needs a line under `nav`.
site_name: envwire
site_description: An environment server for reinforcement learning
site_dir: build/site
use_directory_urls: false  # So that the pages also open without a web server.

nav:
  - Start:
      - Overview: index.md  # The README.
      - tutorial.md
      - install.md
      - pool.md
      - integrations.md
      - ale.md
      - porting.md
  - How-to:
      - environments.md
      - snapshots.md
      - faults.md
      - multi-agent.md
      - weiss.md
      - training.md
      - papers.md
      - self-play.md
      - off-policy.md
      - batches.md
      - daemons.md
      - clusters.md
      - other-languages.md
      - testing.md
  - Reference:
      - api.md
      - api-compat.md
      - api-testing.md
      - commands.md
      - output.md
      - protocol.md
      - security.md
      - performance.md
      - glossary.md
  - Internals:
      - architecture.md
      - step-path.md
      - emulator.md
      - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from other hosts.
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

hooks:
  - scripts/site_pages.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/site_docstrings.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options:
              returns_named_value: false
              returns_multiple_items: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 88
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
