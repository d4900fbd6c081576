site_name: rlkit
strict: true
use_directory_urls: false # so that the site opens from the disk, with no server
hooks: [docs/site_hooks.py]

# Code is highlighted as the site is built, so that its pages load nothing from elsewhere.
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 2
extra_css: [docs/site.css]
markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences

validation:
  omitted_files: warn
  unrecognized_links: warn
  absolute_links: warn
  anchors: warn
not_in_nav: /examples/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }

nav:
  - Start:
      - Overview: README.md
      - docs/tutorial.md
      - docs/from-sb3.md
      - docs/from-rlpyt.md
  - How to:
      - docs/callbacks.md
      - docs/shipping.md
      - docs/custom-loss.md
      - docs/custom-algorithms.md
      - docs/custom-runner.md
      - docs/gpu.md
      - docs/debugging.md
  - Topics:
      - docs/envs-and-masks.md
      - docs/agents.md
      - docs/algorithms.md
      - docs/games.md
      - docs/sets.md
      - docs/modes.md
      - docs/device.md
      - docs/runs.md
      - docs/logging.md
      - docs/checkpoints.md
      - docs/results.md
      - docs/experiments.md
      - docs/scaling.md
  - Reference:
      - docs/batch.md
      - docs/capture.md
      - docs/settings.md
      - docs/api.md
      - docs/architecture.md
      - docs/benchmarks.md
      - CHANGELOG.md
