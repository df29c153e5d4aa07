site_name: dataproto
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages also open as plain files
exclude_docs: "*.py"
hooks: [docs/site_hooks.py]

nav:
  - Overview: index.md
  - tutorial.md
  - Train:
      - agents.md
      - training.md
  - Build a training loop:
      - streams.md
      - episodes.md
      - weights.md
      - checkpoints.md
      - metrics.md
  - Call workers:
      - container.md
      - workers.md
      - futures.md
      - queues.md
      - order.md
  - Scale up:
      - clusters.md
      - replicas.md
      - performance.md
  - Mend a run:
      - errors.md
      - troubleshooting.md
      - tracing.md
  - Migrate:
      - from-verl.md
      - changelog.md
  - API reference:
      - api/dataproto.md
      - api/controller.md
      - api/chat.md
      - api/workers.md
  - Development:
      - contributing.md
      - architecture.md
not_in_nav: source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # It would be fetched from the network.
  features: [content.code.copy, navigation.sections]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/site_hooks.py:FenceDoctests"]
            docstring_section_style: list
            filters: ["!^_", "^__(call|getitem|next)__$"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
