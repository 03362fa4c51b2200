site_name: faltung
site_description: Fast convolutions for PyTorch, NumPy and CuPy
use_directory_urls: false  # So that site/index.html works without a server.
exclude_docs: |
  /hooks.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [src]
theme:
  name: readthedocs
  highlightjs: false  # Pygments colours the code, so no script is fetched.
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false  # Read the source, and never import torch.
            extensions: ["docs/hooks.py:Docstrings"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/train-unet.md
      - guides/serve.md
      - guides/large-volume.md
      - guides/train-binary.md
      - coming-from.md
  - Topics:
      - models.md
      - compile.md
      - freeze.md
      - convolution.md
      - norms.md
      - local.md
      - binary.md
      - rbm.md
      - filters.md
      - signal.md
      - image-files.md
      - scale.md
      - limits.md
  - Reference:
      - reference/models.md
      - reference/convolution.md
      - reference/norms.md
      - reference/nn.md
      - reference/ndimage.md
      - reference/signal.md
      - reference/binary.md
      - reference/rbm.md
      - reference/compat.md
  - Results:
      - Summary: results.md
      - results/models.md
      - results/nets.md
      - results/depthwise.md
      - results/dense.md
      - results/winograd.md
      - results/fft.md
      - results/local.md
      - results/norms.md
      - results/binary.md
      - results/rbm.md
      - results/filter.md
      - results/choice.md
  - Project:
      - benchmarks.md
      - architecture.md
      - credits.md
