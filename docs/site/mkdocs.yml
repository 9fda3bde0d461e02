# `./dev docs` builds this. The site mirrors the repository, so a relative link works in both.
site_name: fusejit
site_description: A runtime JIT for CUDA kernels
docs_dir: assets
site_dir: ../../build-site
use_directory_urls: false
hooks: [pages.py]
watch: [.., ../../README.md, ../../include, ../../python/fusejit]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Guides:
      - Make PyTorch faster:
          - Install, and call ops: docs/python.md
          - Fuse a function: docs/fusion.md
          - Patch a model: docs/models.md
          - Compile a model: docs/compile.md
          - Build an extension: docs/extensions.md
          - Write your own kernel: docs/kernels.md
      - Go to production:
          - Ship kernels: docs/deployment.md
          - Share kernels in a fleet: docs/remote.md
          - Fix a problem: docs/troubleshooting.md
      - Work without PyTorch:
          - CuPy and JAX: docs/arrays.md
          - C++: docs/library.md
          - C, Rust and Go: docs/c.md
  - Ops:
      - Norms, gates and attention: docs/ops.md
      - Matrix products: docs/linear.md
      - Mamba's ops: docs/mamba.md
      - The gated delta rule: docs/delta.md
  - Reference:
      - Python: docs/reference/python.md
      - C++: docs/reference/cpp.md
      - C: docs/reference/c.md
      - Device header: docs/reference/device.md
      - Command: docs/command.md
      - File formats: docs/formats.md
  - About:
      - Performance: docs/performance.md
      - Guarantees: docs/guarantees.md
      - Architecture: docs/architecture.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md

# By default templates/ and hidden files are left out, and a link to one is not an error.
exclude_docs: "!*"
not_in_nav: |
  *.source.md

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [manual.css]

markdown_extensions:
  - attr_list
  - tables
  - toc:
      permalink: true
      toc_depth: 3
  - pymdownx.highlight:
      extend_pygments_lang:
        - {name: jsonc, lang: json}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../../python]
          options:
            allow_inspection: false
            docstring_style: null
            filters: ["!^_", "^__(init|call)__$", "!^(build_)?extensions?$"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
