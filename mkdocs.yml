site_name: bayesband
strict: true
use_directory_urls: false # so that the site can be read from disk
exclude_docs: figures/
hooks: [scripts/site_pages.py]
watch: [bayesband]

theme:
  name: readthedocs
  highlightjs: false # the site loads nothing from elsewhere
  navigation_depth: 2

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            # A method may come from a base class that is not public.
            inherited_members: true
            extensions: [griffe_inherited_docstrings]
            # What only the parts call on each other is left out.
            filters:
              - "!^_"
              - "^__call__$"
              - "!^(plan|as_|is_|numbers_|check_(num_arms|reordering|scale)$)"
              - "!_(for|action|per_run)$"
              - "!^(apply|arrange|arranged|back_up|bounds_totals|combines|could_show|features_of)$"
              - "!^(learns_scale|names_under|outcome_width|require|same_choices|select|tables|watch)$"
            members_order: source
            merge_init_into_class: true
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Start: index.md
  - Experiments:
      - optimization.md
      - command-line.md
      - files.md
  - Policies:
      - choosing.md
      - serving.md
      - features.md
      - context.md
      - offline.md
      - influence.md
      - identification.md
      - adaptive.md
  - Research:
      - studies.md
      - extending.md
      - algorithms.md
      - large-studies.md
  - Posteriors:
      - gaussian-processes.md
      - pyro.md
      - cuda.md
  - Data and state:
      - pandas.md
      - saving.md
      - state.md
  - Notebooks: []
  - Measurements:
      - default.md
      - reproductions.md
      - comparisons.md
      - accuracy.md
      - benchmarks.md
      - limits.md
  - Reference:
      - reference/index.md
      - reference/policies.md
      - reference/posteriors.md
      - reference/acquisitions.md
      - reference/oracles.md
      - reference/feedback.md
      - reference/optimizer.md
      - reference/algorithms.md
      - reference/problems.md
      - reference/studies.md
      - reference/bounds.md
      - reference/readers.md
      - reference/testing.md
  - Project:
      - architecture.md
      - contributing.md
      - changelog.md
