site_name: hookkit
site_description: Typed hooks for PyTorch modules that see every argument, output and gradient.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - admonition
  - tables
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_overloads: false
            members_order: source
            heading_level: 3
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Tour: index.md
  - Recipes: recipes.md
  - Hooks: [hooks.md, gradients.md, structured-values.md, typing.md]
  - Tools: [tools.md, interventions.md, inside.md, vision.md, storage.md]
  - Training and serving: [monitor.md, distributed.md, serving.md]
  - Choosing: [from-torch.md, comparison.md, compatibility.md, benchmarks.md]
  - Reference: [faq.md, api.md, architecture.md]
