site_name: fiftyone-dualmem
site_description: Find the objects that a detector does not know, and turn them into its next labels
strict: true
use_directory_urls: false # so that site/index.html works without a server
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # its fonts would come from another host
  features: [content.code.copy, navigation.footer, navigation.sections]

hooks: [docs/site_hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # importing a verb would start FiftyOne's database
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/site_defaults.py]
            heading_level: 3
            members: false
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Home: index.md
  - Tutorials:
      - tutorial-discover.md
      - tutorial-filter.md
  - How-to:
      - app.md
      - files.md
      - video.md
      - discover.md
      - queue.md
      - labeling-tools.md
      - next-task.md
      - detectors.md
      - undetr.md
      - serving.md
      - scale.md
  - Explanation:
      - how-it-works.md
      - method.md
      - benchmarks.md
  - Reference:
      - glossary.md
      - sdk.md
      - api.md
      - cli.md
      - commands.md
      - inputs.md
      - metrics.md
      - CHANGELOG.md
  - Contributing:
      - CONTRIBUTING.md
      - architecture.md
      - extending.md

not_in_nav: |
  about.md
