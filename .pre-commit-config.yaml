# The hooks call make, so they use the same tools, at the same versions, as CI.
repos:
  - repo: local
    hooks:
      - id: format
        name: make format
        entry: make format
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: lint
        name: make lint
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
