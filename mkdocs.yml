site_name: tilepool
theme:
  name: material
nav:
  - Home: index.md
  - pooling.md
  - tiling.md
  - recipes.md
  - models.md
  - flax.md
  - pytorch.md
  - meshes.md
  - streaming.md
  - other-libraries.md
  - performance.md
  - architecture.md
  - api.md
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            separate_signature: true
            show_signature_annotations: false
