site_name: batchwire
site_description: TensorDicts from disk to device to the other ranks
strict: true
use_directory_urls: false # So that the built site also opens from a folder.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/
watch: [README.md, examples, src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

extra:
  generator: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/hooks.py:Docstrings"]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }
            line_length: 100

nav:
  - Home: index.md
  - installing.md
  - tutorial.md
  - choosing.md
  - guarantees.md
  - Moving over:
      - from-dataloader.md
      - from-ffcv.md
  - Data:
      - datasets.md
      - sources.md
      - tables.md
      - video.md
      - fields.md
      - writing.md
      - object-storage.md
      - durability.md
      - cli.md
  - Loading:
      - loader.md
      - processes.md
      - streams.md
      - stages.md
      - jpegs.md
      - detection.md
      - episodes.md
      - tokens.md
      - unequal-lengths.md
      - mixtures.md
      - audio.md
      - scale.md
      - performance.md
  - Many ranks:
      - collectives.md
      - rl-on-language-models.md
      - frameworks/fabric.md
      - frameworks/trainer.md
      - frameworks/accelerate.md
      - frameworks/transformers.md
      - frameworks/torchrun.md
  - Reinforcement learning:
      - replay.md
      - actors.md
      - rollouts.md
      - frameworks/torchrl.md
  - Reference:
      - reference/data.md
      - reference/fields.md
      - reference/loader.md
      - reference/stages.md
      - reference/collectives.md
      - reference/buffers.md
      - reference/integrations.md
      - reference/ffcv.md
      - reference/errors.md
  - Internals:
      - format.md
      - architecture.md
